"""The diagonal Fisher information: each weight's squared gradient, example by example (eq. 5)."""

from collections.abc import Sequence

from torch import Tensor

from hf_incremental.backend.distributed import own_share, sum_in_place
from hf_incremental.data.examples import Examples
from hf_incremental.errors import DataError
from hf_incremental.strategies.fisher.squared_gradients import squared_gradients


def fisher_of(
    examples: Examples, positions: Sequence[int], batch_size: int, progress: str | None = None
) -> dict[str, Tensor]:
    if not positions:
        raise DataError("No row has a label to take a gradient from.")
    model, own = examples.task_type.model, list(own_share(positions))
    sums = squared_gradients(model, examples, lambda _, batch: examples.losses(batch), own, batch_size, progress)
    sum_in_place(sums.values())
    return {name: total.div_(len(positions)) for name, total in sums.items()}
