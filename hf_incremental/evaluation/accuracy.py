"""Accuracy over all rows, and apart for old and new labels."""

from collections.abc import Collection, Sequence
from typing import Any

import datasets
import evaluate


class OldAndNewAccuracy(evaluate.Metric):
    """An `evaluate` metric over label names that needs no network. `compute` also takes `old_labels`."""

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        names = datasets.Value("string")
        return evaluate.MetricInfo(
            description=__doc__, citation="", features=datasets.Features({"predictions": names, "references": names})
        )

    def _compute(
        self, predictions: Sequence[str], references: Sequence[str], old_labels: Collection[str] | None = None, **_: Any
    ) -> dict[str, Any]:
        old = set(old_labels or ())
        hits: dict[str, list[bool]] = {"": [], "old_": [], "new_": []}
        for prediction, reference in zip(predictions, references, strict=True):
            for group in ("",) if old_labels is None else ("", "old_" if reference in old else "new_"):
                hits[group].append(prediction == reference)
        return {
            f"{group}{name}": value
            for group, found in hits.items()
            if found
            for name, value in (("accuracy", sum(found) / len(found)), ("rows", len(found)))
        }
