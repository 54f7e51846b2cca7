"""The diagonal Fisher information: each weight's squared gradient, example by example (eq. 5)."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hf_incremental.backend.distributed import distributed_context, own_share, sum_in_place
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.data.collation import Collator
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.strategies.fisher.squared_gradients import squared_gradients
from hf_incremental.tasks import Examples, labelled, rows_of


def compute_fisher(
    model: Any,
    dataset: Any,
    processing_class: Any = None,
    data_collator: Collator | None = None,
    batch_size: int = 16,
    shared_by: Any = None,
) -> dict[str, Tensor]:
    """The mean over rows of each trainable parameter's squared gradient, by parameter name.

    A row's loss is the one that the model gives for that row alone. The result does not depend on `batch_size`, which
    only bounds the memory used. The calling process does all the work, unless every process of a job calls this with
    the same model and rows, and with its `TrainingArguments` as `shared_by`.
    """
    if is_sharded(model):
        raise IncrementalError("A sharded model gives no gradient for each row. Compute this before it is sharded.")
    with distributed_context(shared_by) if shared_by else nullcontext():
        rows = labelled(model, rows_of(model, dataset, processing_class, data_collator), strict=True)
        return fisher_of(model, rows, range(len(rows)), batch_size)


def fisher_of(
    model: Any, rows: Examples, positions: Sequence[int], batch_size: int, progress: str | None = None
) -> dict[str, Tensor]:
    if not positions:
        raise DataError("No row has a label to take a gradient from.")
    own = list(own_share(positions))
    sums = squared_gradients(model, rows, lambda _, batch: rows.losses(model, batch), own, batch_size, progress)
    sum_in_place(sums.values())
    return {name: total.div_(len(positions)) for name, total in sums.items()}
