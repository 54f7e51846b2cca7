from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from hf_incremental.data import Batch
from hf_incremental.data.labels import model_labels
from hf_incremental.files.examples import Target


class TaskType(ABC):
    """In every method, `names` are those of the model's outputs."""

    flag: str
    """The value of `--task`."""
    problem_type: str | None = None
    file_target: Target
    auto_class = "AutoModelForSequenceClassification"
    figure: str
    """The main one of `measure`'s figures: "accuracy", "f1" or "loss"."""
    is_language = False
    has_labels = True
    """Whether targets are made of named labels, which replay rows are then grouped by."""

    def names(self, model: Any) -> list[str]:
        return model_labels(model)

    @abstractmethod
    def targets(self, rows: Any, names: Sequence[str]) -> list[Any]:
        """Each row's target, with labels spelled out."""

    @abstractmethod
    def tensor(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Tensor:
        """The targets of a batch, as the model's `labels` argument."""

    def logits(self, model: Any, batch: Batch) -> Tensor:
        return model(**{key: value for key, value in batch.items() if key != "labels"})["logits"]

    @abstractmethod
    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss, as the model would give it for that row alone."""

    @abstractmethod
    def outcomes(self, logits: Tensor, batch: Batch, names: Sequence[str]) -> list[Any]:
        """What `measure` needs to know of each row."""

    @abstractmethod
    def measure(
        self, outcomes: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Figures with "rows" and the `figure`. Given the `old` labels, also for those and the new apart."""

    def score(self, outcomes: Sequence[Any], targets: Sequence[Any], labels: Collection[str]) -> float:
        """The `figure` as far as these labels go. Every row has one of them, if the task type has labels."""
        return self.measure(outcomes, targets)[self.figure]

    def labels_of(self, target: Any) -> list[str]:
        return []

    def within(self, target: Any, known: Collection[str]) -> Any:
        """As much of a target as a model with these labels can be asked for, or None."""
        return target if all(label in known for label in self.labels_of(target)) else None


class RowTask(TaskType):
    """A task type with one prediction for each row."""

    @abstractmethod
    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        """Each row's prediction, in the form of a target, and the scores of the predictions, if they have any."""

    def leads(self, logits: Tensor, threshold: float | None) -> Tensor:
        """How far each row's logits are from giving another answer. Any change alters a number."""
        return logits.new_zeros(len(logits))

    def outcomes(self, logits: Tensor, batch: Batch, names: Sequence[str]) -> list[Any]:
        return self.answers(logits.float().cpu(), names)[0]


def as_lists(labels: Sequence[Any]) -> list[list[Any]]:
    return [label if isinstance(label, list) else [label] for label in labels]
