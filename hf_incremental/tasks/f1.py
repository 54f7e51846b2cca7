"""Micro-averaged F1, for task types whose rows hold several findings."""

from collections.abc import Collection, Sequence
from typing import Any

Findings = set[tuple[Any, ...]]
"""Each starts with its label."""


def f1(found: Sequence[Findings], true: Sequence[Findings], labels: Collection[str] | None = None) -> float:
    def count(findings: Findings) -> int:
        return sum(labels is None or finding[0] in labels for finding in findings)

    shared = sum(count(one & other) for one, other in zip(found, true, strict=True))
    total = sum(map(count, [*found, *true]))
    return 2 * shared / total if total else 1.0


def old_and_new_f1(found: Sequence[Findings], true: Sequence[Findings], old: Collection[str] | None) -> dict[str, Any]:
    metrics = {"f1": f1(found, true), "rows": len(true)}
    if old is None:
        return metrics
    present = {finding[0] for findings in true for finding in findings}
    for group, labels in (("old", present & set(old)), ("new", present - set(old))):
        if labels:
            rows = sum(any(finding[0] in labels for finding in findings) for findings in true)
            metrics |= {f"{group}_f1": f1(found, true, labels), f"{group}_rows": rows}
    return metrics
