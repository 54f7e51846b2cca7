"""One label a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_incremental.rows import DatasetRows
from hf_incremental.rows.labels import single_labels
from hf_incremental.tasks.base import TaskType

IGNORED_LABEL = -100


class SingleLabel(TaskType):
    flag = "classification"
    problem_type = "single_label_classification"
    file_target = "single_label"

    def targets(self, rows: DatasetRows, names: Sequence[str]) -> list[Any]:
        return single_labels(rows, names)

    def tensor(self, targets: Sequence[Any], names: Sequence[str]) -> Tensor:
        ids = {name: index for index, name in enumerate(names)}
        return torch.tensor([ids.get(target, IGNORED_LABEL) for target in targets])

    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        """None where the best label's probability is below `threshold`."""
        scores, ids = (values.tolist() for values in logits.softmax(1).max(1))
        return [names[id] if score >= (threshold or 0) else None for id, score in zip(ids, scores, strict=True)], scores

    def measure(
        self, answers: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        # Importing `evaluate` takes a while, and most runs have no use for it.
        from hf_incremental.metrics.accuracy import OldAndNewAccuracy

        return OldAndNewAccuracy().compute(predictions=answers, references=targets, old_labels=old)

    def labels_of(self, target: Any) -> list[str]:
        return [target]
