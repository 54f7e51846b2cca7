"""Any number of labels a row."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.labels import namer, require_labels
from hf_incremental.errors import DataError
from hf_incremental.tasks.base import RowTask, as_lists
from hf_incremental.tasks.f1 import Findings, f1, old_and_new_f1


def is_indicator(rows: Sequence[Any]) -> bool:
    """Whether rows are vectors of 0 and 1. A list of ids has no floats, and no id twice."""
    values = [value for row in rows for value in row]
    alike = len({len(row) for row in rows}) == 1 and all(value in (0, 1) for value in values)
    return alike and (any(isinstance(value, float) for value in values) or any(len(set(r)) < len(r) for r in rows))


class MultiLabel(RowTask):
    flag = "multi-label"
    problem_type = "multi_label_classification"
    file_target = "multi_label"
    figure = "f1"

    def targets(self, rows: DatasetInputs, names: Sequence[str]) -> list[Any]:
        lists = as_lists(require_labels(rows))
        if {tuple(row) for row in lists} == {(0, 1), (1, 0)} and isinstance(lists[0][0], int):
            raise DataError("Labels such as [1, 0] could be ids or a vector. Give names, or the floats [1.0, 0.0].")
        if is_indicator(lists):
            if len(lists[0]) < len(names):
                raise DataError(
                    f"The rows have vectors of {len(lists[0])} labels, and the model has {len(names)}. Give the labels "
                    "by name, or a place for each of the model's."
                )
            lists = [[index for index, value in enumerate(row) if value] for row in lists]
        name = namer(names)
        for position, row in enumerate(lists):
            if not all(isinstance(label, str) or (isinstance(label, int) and label >= 0) for label in row):
                raise DataError(f"Row {position} has the labels {row}. Expected names, ids, or a vector of 0 and 1.")
        return [sorted({label if isinstance(label, str) else name(label) for label in row}) for row in lists]

    def tensor(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Tensor:
        return torch.tensor([[float(name in target) for name in names] for target in map(set, targets)])

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits.float(), labels, reduction="none").mean(1)

    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        """The labels whose probability reaches `threshold`, or one half, the likeliest first."""
        scores, ids = logits.sigmoid().sort(1, descending=True)
        counts = (scores >= (0.5 if threshold is None else threshold)).sum(1).tolist()
        return (
            [[names[id] for id in row[:count].tolist()] for row, count in zip(ids, counts, strict=True)],
            [row[:count].tolist() for row, count in zip(scores, counts, strict=True)],
        )

    def leads(self, logits: Tensor, threshold: float | None) -> Tensor:
        return (logits - torch.tensor(0.5 if threshold is None else threshold).logit()).abs().amin(1)

    def measure(
        self, outcomes: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Accuracy counts rows whose labels are all right. F1 is over all pairs of a row and a label."""
        found, true = _findings(outcomes), _findings(targets)
        exact = sum(ours == theirs for ours, theirs in zip(found, true, strict=True))
        return {"accuracy": exact / len(true)} | old_and_new_f1(found, true, old)

    def score(self, outcomes: Sequence[Any], targets: Sequence[Any], labels: Collection[str]) -> float:
        return f1(_findings(outcomes), _findings(targets), labels)

    def labels_of(self, target: Any) -> list[str]:
        return list(target)

    def within(self, target: Any, known: Collection[str]) -> Any:
        return [label for label in target if label in known]


def _findings(rows: Sequence[Any]) -> list[Findings]:
    return [{(label,) for label in row} for row in rows]
