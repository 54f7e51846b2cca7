from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hf_incremental.files.examples import Target
from hf_incremental.rows import DatasetRows


class TaskType(ABC):
    """In every method, `names` are those of the model's outputs."""

    flag: str
    """The value of `--task`."""
    problem_type: str
    file_target: Target

    @abstractmethod
    def targets(self, rows: DatasetRows, names: Sequence[str]) -> list[Any]:
        """Each row's target, with labels spelled out."""

    @abstractmethod
    def tensor(self, targets: Sequence[Any], names: Sequence[str]) -> Tensor:
        """Targets as the model's `labels` argument."""

    @abstractmethod
    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        """Each row's prediction, in the form of a target, and the scores of the predictions, if they have any."""

    @abstractmethod
    def measure(
        self, answers: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Figures with "rows", and "accuracy" or "loss". Given the `old` labels, also for those and the new apart."""

    def labels_of(self, target: Any) -> list[str]:
        return []
