"""One label a row."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.labels import single_labels
from hf_incremental.data.padding import IGNORED
from hf_incremental.tasks.base import RowTask


class SingleLabel(RowTask):
    flag = "classification"
    problem_type = "single_label_classification"
    file_target = "single_label"
    figure = "accuracy"

    def targets(self, rows: DatasetInputs, names: Sequence[str]) -> list[Any]:
        return single_labels(rows, names)

    def tensor(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Tensor:
        ids = {name: index for index, name in enumerate(names)}
        return torch.tensor([ids.get(target, IGNORED) for target in targets])

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), labels, reduction="none")

    def answers(self, logits: Tensor, names: Sequence[str], threshold: float | None = None) -> tuple[list[Any], Any]:
        """None where the best label's probability is below `threshold`."""
        scores, ids = (values.tolist() for values in logits.softmax(1).max(1))
        return [names[id] if score >= (threshold or 0) else None for id, score in zip(ids, scores, strict=True)], scores

    def leads(self, logits: Tensor, threshold: float | None) -> Tensor:
        if logits.shape[1] == 1:
            return logits.new_ones(len(logits))
        best, others = logits.max(1).values, logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)
        to_threshold = best - others.logsumexp(1) - torch.tensor(threshold or 0.0).logit()
        return (best - others.amax(1)).minimum(to_threshold.abs())

    def measure(
        self, outcomes: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        # Importing `evaluate` takes a while, and most runs have no use for it.
        from hf_incremental.evaluation.accuracy import OldAndNewAccuracy

        return OldAndNewAccuracy().compute(predictions=outcomes, references=targets, old_labels=old)

    def score(self, outcomes: Sequence[Any], targets: Sequence[Any], labels: Collection[str]) -> float:
        return sum(ours == label for ours, label in zip(outcomes, targets, strict=True)) / len(targets)

    def labels_of(self, target: Any) -> list[str]:
        return [target]
