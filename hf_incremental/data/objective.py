"""What a model is to predict for each example, and how that is scored. `TaskType` adds how it is learned."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_incremental.architecture import inputs_of
from hf_incremental.data.inputs import Inputs
from hf_incremental.data.padding import MASK, Batch
from hf_incremental.label_counts import LabelCounts
from hf_incremental.types import Model, Outputs

# The share of examples whose losses count as outliers, where a loss has no scale of its own.
OUTLIERS = 0.1
Findings = set[tuple[Any, ...]]
"""What an example holds, such as labels or entities. Each starts with its label."""


class Objective(ABC):
    """A target is whatever JSON value says what an example should give, or `()` if only its inputs say so."""

    name: ClassVar[str]
    """As the checkpoint and `--task` give it."""
    metric: ClassVar[str] = "loss"
    """The one of `metrics` that forgetting is measured by: "accuracy", "f1" or "loss"."""
    has_labels: ClassVar[bool] = False
    """Whether targets are made of named labels, which replay examples are then grouped by."""
    background: ClassVar[tuple[str, ...]] = ()
    """Labels that belong to no task, as a tagger's "O"."""
    protects_weights: ClassVar[bool] = False
    """Whether `protect="auto"` means shut-off."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @property
    def names(self) -> list[str]:
        """Of the model's outputs, if it has a head of named ones."""
        return []

    @abstractmethod
    def per_example_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Each example's loss, as the model would give it for that example alone."""

    @abstractmethod
    def predictions(self, outputs: Outputs, batch: Batch) -> list[Any]:
        """What `metrics` needs to know of each example."""

    @abstractmethod
    def metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
        """They include the one that `metric` names."""

    def label_tensors(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Batch:
        """What a batch of inputs lacks for the loss."""
        return {}

    def outputs(self, model: Model, batch: Batch) -> Outputs:
        return model(**{key: value for key, value in batch.items() if key != "labels"})

    def features(self, model: Model, batch: Batch) -> Tensor:
        """One vector for each example, by which replay selects."""
        with inputs_of(self.output_layer()) as seen:
            self.outputs(model, batch)
        return self.pooled(seen[0].float(), batch)

    def output_layer(self) -> nn.Linear:
        return [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)][-1]

    def pooled(self, states: Tensor, batch: Batch) -> Tensor:
        """The features in the output layer's input: for tokens, their mean."""
        if states.ndim == 2:
            return states
        counted = self.counted(batch)[..., None]
        return (states * counted).sum(1) / counted.sum(1).clamp(min=1)

    def counted(self, batch: Batch) -> Tensor:
        """The tokens that the loss is taken over."""
        return batch.get(MASK, torch.ones_like(batch["input_ids"]))

    def amount(self, batch: Batch) -> Tensor | int:
        """How much a batch counts in its step: what the model's own loss is a mean over."""
        return len(next(iter(batch.values())))

    def errors(self, losses: Tensor) -> Tensor:
        """From 0 to 1, and above a half for an example that is probably wrong."""
        typical = losses.kthvalue(max(1, round(len(losses) * (1 - OUTLIERS))))[0]
        return losses / (losses + typical).clamp(min=1e-30)

    def measure(
        self, predictions: Sequence[Any], targets: Sequence[Any], old: Collection[str] | None = None
    ) -> dict[str, Any]:
        """The metrics and the number of rows. Given the `old` labels, also for those and for the new ones."""
        predictions = self.comparable(predictions, targets)
        apart = {} if old is None else self.old_and_new(predictions, targets, set(old))
        return self.metrics(predictions, targets) | {"rows": len(targets)} | apart

    def comparable(self, predictions: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        """The predictions, without what the targets as a whole have no say on."""
        return predictions

    def old_and_new(self, predictions: Sequence[Any], targets: Sequence[Any], old: set[str]) -> dict[str, float]:
        return {}

    def score(self, predictions: Sequence[Any], targets: Sequence[Any], labels: Collection[str]) -> float:
        """The `metric`, as far as these labels go."""
        return self.metrics(predictions, targets)[self.metric]

    def loss_scale(self, loss: float, targets: Sequence[Any]) -> float:
        """What a rise from this `loss` is a fraction of."""
        return loss

    def by_label(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, LabelCounts]:
        found, true = self._findings(self.comparable(predictions, targets), targets)
        right = [ours & theirs for ours, theirs in zip(found, true, strict=True)]
        counts = [Counter(finding[0] for row in rows for finding in row) for rows in (true, found, right)]
        return {label: LabelCounts(*(one[label] for one in counts)) for label in sorted(counts[0] | counts[1])}

    def finding_types(self, labels: Collection[str]) -> set[str]:
        """What findings with these labels start with."""
        return set(labels)

    def is_right(self, prediction: Any, target: Any) -> bool:
        return self.metrics([prediction], [target])["accuracy"] == 1

    def _findings(self, predictions: Sequence[Any], targets: Sequence[Any]) -> tuple[list[Findings], list[Findings]]:
        found, true = ([{(label,) for label in self.labels_of(row)} for row in rows] for rows in (predictions, targets))
        return found, true

    def labels_of(self, target: Any) -> list[str]:
        return []

    @classmethod
    def renamed(cls, target: Any, names: Mapping[str, str]) -> Any:
        return [cls.renamed(one, names) for one in target] if isinstance(target, list) else names.get(target, target)

    def within(self, target: Any, known: Collection[str]) -> Any:
        """As much of a target as a model with these labels can be asked for, or None."""
        return target if all(label in known for label in self.labels_of(target)) else None

    def supersedes(self, shown: set[str], target: Any) -> bool:
        """Whether a task with the labels `shown` corrects a stored example's `target`, if it brings it again."""
        return True

    def contents(self, inputs: Inputs, targets: Sequence[Any]) -> Sequence[Any]:
        """What tells examples with the same inputs apart."""
        return targets
