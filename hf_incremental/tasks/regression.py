"""One or more numbers a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_incremental.errors import DataError
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.labels import require_labels
from hf_incremental.tasks.base import TaskType


class Regression(TaskType):
    flag = "regression"
    problem_type = "regression"
    file_target = "regression"

    def targets(self, rows: DatasetRows, names: Sequence[str]) -> list[Any]:
        lists = [label if isinstance(label, list) else [label] for label in require_labels(rows)]
        width = len(names or lists[0])
        for position, row in enumerate(lists):
            if len(row) != width or not all(isinstance(value, int | float) for value in row):
                raise DataError(f"Row {position} has the target {row}. Expected numbers, {width} in each row.")
        return [[float(value) for value in row] for row in lists]

    def tensor(self, targets: Sequence[Any], names: Sequence[str]) -> Tensor:
        return torch.tensor(targets).squeeze(1)

    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        return logits.tolist(), None

    def measure(
        self, answers: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """The loss is the mean squared error."""
        errors = torch.tensor(answers, dtype=torch.float64) - torch.tensor(targets, dtype=torch.float64)
        return {"loss": float(errors.square().mean()), "rows": len(errors)}
