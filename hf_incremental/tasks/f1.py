"""Micro-averaged F1, for task types whose examples hold several findings."""

from collections.abc import Collection, Sequence
from typing import Any

from hf_incremental.data.objective import Findings
from hf_incremental.tasks.head import HeadTask


def f1(found: Sequence[Findings], true: Sequence[Findings], labels: Collection[str] | None = None) -> float:
    def count(findings: Findings) -> int:
        return sum(labels is None or finding[0] in labels for finding in findings)

    shared = sum(count(one & other) for one, other in zip(found, true, strict=True))
    total = sum(map(count, [*found, *true]))
    return 2 * shared / total if total else 1.0


class F1Task(HeadTask):
    metric = "f1"

    def score(self, predictions: Sequence[Any], targets: Sequence[Any], labels: Collection[str]) -> float:
        return f1(*self._findings(predictions, targets), self.finding_types(labels))

    def old_and_new(self, predictions: Sequence[Any], targets: Sequence[Any], old: set[str]) -> dict[str, float]:
        (found, true), metrics = self._findings(predictions, targets), dict[str, float]()
        present = {finding[0] for findings in true for finding in findings}
        for group, labels in (("old", present & self.finding_types(old)), ("new", present - self.finding_types(old))):
            if labels:
                rows = sum(any(finding[0] in labels for finding in findings) for findings in true)
                metrics |= {f"{group}_f1": f1(found, true, labels), f"{group}_rows": rows}
        return metrics

    def supersedes(self, shown: set[str], target: Any) -> bool:
        return shown.issuperset(self.labels_of(target))
