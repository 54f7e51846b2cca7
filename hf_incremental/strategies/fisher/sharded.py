"""The diagonal Fisher information of a sharded model. FSDP averages the processes' gradients before they could be
squared, so all processes take the same example, and each squares its own part of the gradient."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hf_incremental.backend.distributed import gathered
from hf_incremental.backend.sharding import local, reshard, whole
from hf_incremental.data import inference_batches
from hf_incremental.data.examples import Examples


class ShardedFisher(Mapping[str, Tensor]):
    """Gives one whole tensor at a time. All processes must create it, and read it, together."""

    def __init__(self, examples: Examples, positions: Sequence[int], progress: str | None) -> None:
        reshard(model := examples.task_type.model)
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._means = {name: torch.zeros_like(values, dtype=torch.float32) for name, values in parameters.items()}
        model.zero_grad()
        gathered(None)
        with torch.enable_grad():
            for _, batch in inference_batches(model, examples, positions, 1, progress):
                examples.losses(batch).sum().backward()
                for name, parameter in parameters.items():
                    if parameter.grad is not None:
                        gradient = local(parameter.grad).float()
                        local(self._means[name]).addcmul_(gradient, gradient, value=1 / len(positions))
                    parameter.grad = None
        reshard(model)

    def __getitem__(self, name: str) -> Tensor:
        return whole(self._means[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)
