"""One label an example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.labels import single_labels
from hf_incremental.data.padding import IGNORED
from hf_incremental.strategies.alignment.strategy import Alignment, ClassifierAlignment
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.distillation.losses import Divergence, softmax_divergence
from hf_incremental.strategies.pseudo_rehearsal.strategy import ModelInversion
from hf_incremental.strategies.pseudo_rehearsal.unlabeled import UnlabeledReplay, like_new_labels
from hf_incremental.tasks.sequence import SequenceTask
from hf_incremental.types import Outputs


class SingleLabel(SequenceTask):
    name = "classification"
    problem_type = "single_label_classification"
    metric, decoder = "accuracy", "softmax"
    sorts_batches = retires_labels = True

    def _methods(self) -> tuple[list[Strategy], Alignment, Divergence]:
        alignment = ClassifierAlignment()
        return [UnlabeledReplay(like_new_labels), ModelInversion(alignment)], alignment, softmax_divergence

    def first_defaults(self, rows: int) -> dict[str, float]:
        return self._first_epochs(rows)

    def targets(self, inputs: DatasetInputs, names: Sequence[str]) -> list[Any]:
        return single_labels(inputs, names)

    def label_tensors(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Batch:
        ids = {name: index for index, name in enumerate(names)}
        return {"labels": torch.tensor([ids.get(target, IGNORED) for target in targets], dtype=torch.long)}

    def per_example_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return functional.cross_entropy(outputs["logits"].float(), batch["labels"], reduction="none")

    def errors(self, losses: Tensor) -> Tensor:
        """One minus the label's probability."""
        return -(-losses).expm1()

    def answers(self, logits: Tensor) -> list[Any]:
        names = self.names
        return [names[id] for id in logits.argmax(1).tolist()]

    def metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
        return {"accuracy": sum(ours == label for ours, label in zip(predictions, targets, strict=True)) / len(targets)}

    def old_and_new(self, predictions: Sequence[Any], targets: Sequence[Any], old: set[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        for group, is_old in (("old", True), ("new", False)):
            pairs = zip(predictions, targets, strict=True)
            if hits := [ours == label for ours, label in pairs if (label in old) == is_old]:
                found |= {f"{group}_accuracy": sum(hits) / len(hits), f"{group}_rows": len(hits)}
        return found

    def labels_of(self, target: Any) -> list[str]:
        return [target]

    def target_problem(self, targets: Sequence[Any], labels: Sequence[str]) -> str | None:
        return None if all(target in labels for target in targets) else "not one of the manifest's"
