"""The diagonal Fisher information: each weight's squared gradient, example by example (eq. 5)."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.protect.squared_gradients import squared_gradients
from hf_incremental.rows import Batch, DatasetRows, Rows
from hf_incremental.rows.labels import label_ids, model_labels, single_labels


def compute_fisher(
    model: Any,
    dataset: Any,
    processing_class: Any = None,
    data_collator: Callable[[list[Any]], Any] | None = None,
    batch_size: int = 16,
) -> dict[str, Tensor]:
    """The mean over a classifier's rows of each trainable parameter's squared gradient, by parameter name.

    The result does not depend on `batch_size`, which only bounds the memory used.
    """
    rows = DatasetRows(dataset, model, processing_class, data_collator)
    labels = label_ids(model, single_labels(rows, model_labels(model)))
    return fisher_of(model, rows, labels, range(len(rows)), batch_size)


def fisher_of(
    model: nn.Module, rows: Rows, labels: Tensor, positions: Sequence[int], batch_size: int, progress: str | None = None
) -> dict[str, Tensor]:
    def losses(chosen: Tensor, batch: Batch) -> Tensor:
        logits = model(**batch)["logits"]
        return functional.cross_entropy(logits.float(), labels[chosen].to(logits.device), reduction="none")

    sums = squared_gradients(model, rows, losses, positions, batch_size, progress)
    return {name: total.div_(len(positions)) for name, total in sums.items()}
