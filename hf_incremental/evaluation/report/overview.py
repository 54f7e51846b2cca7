"""How good the model is as a whole, and on each label or kind of request."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from hf_incremental.evaluation.history import source_name
from hf_incremental.evaluation.transfer import (
    EVALUATION,
    HELD_OUT,
    History,
    Score,
    earlier_score,
    main_measure,
    recorded_scores,
)
from hf_incremental.evaluation.uncertainty import MEASURABLE_ROWS, likely_range
from hf_incremental.label_counts import LabelCounts

LABEL_COLUMNS = ["Label", "Rows", "Precision", "Recall", "Recall is likely"]
DRIFT_COLUMNS = ["Requests", "Changed", "Drift"]


class Overall(NamedTuple):
    """The model's score on all rows that a task measured it on."""

    task: int
    date: str | None
    measure: str
    score: float
    rows: int
    source: str

    @property
    def shown(self) -> str:
        return f"{self.score:.4g}" if self.measure == "loss" else f"{self.score:.1%}"

    @property
    def basis(self) -> str:
        source = self.source.replace("rows", "row") if self.rows == 1 else self.source
        return f"{self.rows:,} {source}"

    @property
    def likely(self) -> str:
        return likely_range(self.score, self.rows) if self.measure == "accuracy" else ""


def overall_scores(history: History) -> dict[int, Overall]:
    """Of the tasks that measured enough rows."""
    found, scores = {}, recorded_scores(history)
    for number, entry in enumerate(history, 1):
        evaluation, place = entry.get("evaluation", {}), (number, entry.get("date"))
        if measure := main_measure(evaluation):
            found[number] = Overall(*place, measure, evaluation[measure], evaluation["rows"], EVALUATION)
        elif pooled := pooled_score(entry, number, scores.get(number, {}).get(number)):
            found[number] = pooled
    return {number: one for number, one in found.items() if one.rows >= MEASURABLE_ROWS}


def pooled_score(entry: Mapping[str, Any], number: int, own: Score | None) -> Overall | None:
    """Over a row of the matrix, with each task counting by its rows."""
    parts = [one for one in (earlier_score(entry, number), own) if one and one.rows > 0]
    if not parts:
        return None
    sizes, measure, source = [one.rows for one in parts], entry["retention"]["measure"], parts[0].source
    # F1 scores every task on all the evaluation rows.
    rows = max(sizes) if measure == "f1" and source != HELD_OUT else sum(sizes)
    return Overall(
        number, entry.get("date"), measure, fmean([one.after for one in parts], sizes), rows, source_name(source)
    )


def as_figures(counts: Mapping[str, LabelCounts]) -> dict[str, dict[str, float | None]]:
    return {
        label: one._asdict() | {"precision": one.precision, "recall": one.recall, "f1": one.f1}
        for label, one in counts.items()
    }


def label_table(counts: Mapping[str, LabelCounts]) -> list[list[str]]:
    """Label, rows, precision, recall and its likely range, the weakest label first."""

    def row(label: str, one: LabelCounts) -> list[str]:
        shares = ("-" if share is None else f"{share:.1%}" for share in (one.precision, one.recall))
        return [label, f"{one.rows:,}", *shares, likely_range(one.recall or 0, one.rows)]

    return [
        row(label, counts[label])
        for label in sorted(counts, key=lambda label: (not counts[label].rows, counts[label].f1))
    ]


def drift_table(drift: Mapping[str, Any]) -> list[list[str]]:
    """The kind of request that moved most comes first."""
    kinds = sorted(drift.get("kinds", {}).items(), key=lambda item: -item[1]["divergence"])
    return [
        [kind, f"{round(one['changed'] * one['requests'])} of {one['requests']}", f"{one['divergence']:.3f}"]
        for kind, one in kinds
    ]
