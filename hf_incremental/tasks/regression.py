"""One or more numbers a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.labels import require_labels
from hf_incremental.errors import DataError
from hf_incremental.tasks.base import RowTask, as_lists


class Regression(RowTask):
    flag = "regression"
    problem_type = "regression"
    file_target = "regression"
    figure = "loss"
    has_labels = False

    def targets(self, rows: DatasetInputs, names: Sequence[str]) -> list[Any]:
        lists = as_lists(require_labels(rows))
        width = len(names or lists[0])
        for position, row in enumerate(lists):
            if len(row) != width or not all(isinstance(value, int | float) for value in row):
                raise DataError(f"Row {position} has the target {row}. Expected numbers, {width} in each row.")
        return [[float(value) for value in row] for row in lists]

    def tensor(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Tensor:
        return torch.tensor(targets).squeeze(1)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(logits.float(), labels.view_as(logits), reduction="none").mean(1)

    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        return logits.tolist(), None

    def measure(
        self, outcomes: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """The loss is the mean squared error."""
        errors = torch.tensor(outcomes, dtype=torch.float64) - torch.tensor(targets, dtype=torch.float64)
        return {"loss": float(errors.square().mean()), "rows": len(errors)}
