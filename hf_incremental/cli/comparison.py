"""A model against its baseline, label by label and row by row."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from datasets import Dataset

from hf_incremental.cli.gate import FAILED, exceeds
from hf_incremental.cli.summary import LISTED_ROWS, counted, shown_input
from hf_incremental.data.objective import Objective
from hf_incremental.label_counts import LabelCounts


class LabelDrop(NamedTuple):
    label: str
    rows: int
    baseline: float
    model: float

    @property
    def drop(self) -> float:
        return self.baseline - self.model


class WrongRow(NamedTuple):
    row: int
    """Among the rows that were scored, from 1."""
    input: str
    label: Any
    prediction: Any


@dataclass(frozen=True)
class Details:
    measure: str
    labels: list[LabelDrop]
    """The baseline's, the largest fall first."""
    now_wrong: list[WrongRow]
    now_right: int
    limit: float | None

    @classmethod
    def of(
        cls,
        task: Objective,
        rows: Dataset,
        targets: Sequence[Any],
        predictions: tuple[Sequence[Any], Sequence[Any]],
        old: Collection[str],
        limit: float | None,
    ) -> Details:
        """`predictions` are the baseline's and the model's, and `old` the labels that the baseline has learned."""
        measure, watched = "recall" if task.metric == "accuracy" else "f1", task.finding_types(old)
        before, after = (task.by_label(one, targets) for one in predictions)
        drops = [
            LabelDrop(label, counts.rows, _score(before, label, measure), _score(after, label, measure))
            for label, counts in after.items()
            if label in watched and counts.rows
        ]
        hits = list(
            zip(
                *(list(map(task.is_right, task.comparable(one, targets), targets, strict=True)) for one in predictions),
                strict=True,
            )
        )
        kept = {*old, *task.background}
        lost = [
            at for at, hit in enumerate(hits) if hit == (True, False) and kept.issuperset(task.labels_of(targets[at]))
        ]
        wrong = [WrongRow(at + 1, shown_input(rows[at]), targets[at], predictions[1][at]) for at in lost]
        return cls(measure, sorted(drops, key=lambda one: -one.drop), wrong, hits.count((False, True)), limit)

    @property
    def failed(self) -> list[LabelDrop]:
        return [one for one in self.labels if self.limit is not None and exceeds(one.drop, self.limit)]

    @property
    def status(self) -> int:
        return FAILED if self.failed else 0

    def as_json(self) -> dict[str, Any]:
        labels = {
            one.label: {key: getattr(one, key) for key in ("rows", "baseline", "model", "drop")} for one in self.labels
        }
        gate = {"max_label_drop": self.limit, "failed_labels": [one.label for one in self.failed]}
        return {
            "labels": labels,
            "now_wrong": [one._asdict() for one in self.now_wrong],
            "now_right": self.now_right,
        } | gate

    def __str__(self) -> str:
        name, fell = "Recall" if self.measure == "recall" else "F1", [one for one in self.labels if one.drop > 0]
        lines = [f"{name} fell for {len(fell):,} of the baseline's labels{':' if fell else '.'}"]
        lines += _some([f"{one.label!r}: {one.baseline:.1%} to {one.model:.1%} on {counted(one.rows)}" for one in fell])
        lines += [
            f"From wrong to right: {counted(self.now_right)}. From right to wrong: {counted(len(self.now_wrong))}."
        ]
        lines += _some([f"{one.input!r} is {one.label!r}, and now gets {one.prediction!r}" for one in self.now_wrong])
        if self.limit is not None:
            allowed = f"--max-label-drop {self.limit:g} allows a fall of {100 * self.limit:g} points"
            lines += [
                f"Failed for {len(self.failed):,} of the labels: {allowed}." if self.failed else f"Passed: {allowed}."
            ]
        return "\n".join(lines)


def _score(counts: Mapping[str, LabelCounts], label: str, measure: str) -> float:
    return getattr(counts[label], measure) or 0.0


def _some(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - LISTED_ROWS:,} more, which --json lists"] * (len(lines) > LISTED_ROWS)
    return [f"  {line}" for line in lines[:LISTED_ROWS] + more]
