"""Batches for many processes that together are exactly one process's, where Accelerate's would repeat rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Sampler
from transformers import TrainingArguments

from hf_incremental.backend.distributed import distributed_context, on_main, shard

POSITIONS = "incremental_positions"
"""The entry of a training batch that tells the loop which examples it holds."""
_KEPT = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "in_order",
)


@dataclass
class ShardedBatches(Sampler[list[int]]):
    """This process's rows of each batch. `batch_size` counts those of one process."""

    sampler: Any
    batch_size: int
    args: TrainingArguments

    def __len__(self) -> int:
        full, rest = divmod(len(self.sampler), self._size)
        return full + bool(rest and not self.args.dataloader_drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        # A sampler may draw from a generator that the processes have used differently.
        with distributed_context(self.args):
            order = on_main(lambda: list(self.sampler))
        for start in range(0, len(self) * self._size, self._size):
            yield shard(order[start : start + self._size], self.args.process_index, self.args.world_size)[0]

    @property
    def ends_idle(self) -> bool:
        """Whether an epoch's last batch has no row left for this process."""
        return not self.args.dataloader_drop_last and 0 < len(self.sampler) % self._size <= self.args.process_index

    @property
    def _size(self) -> int:
        return self.batch_size * self.args.world_size


def loader_with(batches: ShardedBatches, like: DataLoader[Any], accelerator: Accelerator) -> DataLoader[Any]:
    loader = DataLoader(like.dataset, batch_sampler=batches, **{name: getattr(like, name) for name in _KEPT})
    alone = {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
    return prepare_data_loader(
        loader, accelerator.device, put_on_device=True, non_blocking=accelerator.non_blocking, **alone
    )
