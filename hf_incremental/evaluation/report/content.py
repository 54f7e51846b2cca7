"""What a report says, whatever its form."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from math import isclose, isfinite
from typing import Any, NamedTuple

from hf_incremental.evaluation.history import changed_answers
from hf_incremental.evaluation.report.changes import changes
from hf_incremental.evaluation.report.overview import Overall, as_figures, overall_scores, pooled_score
from hf_incremental.evaluation.transfer import (
    EVALUATION,
    MEASURES,
    Score,
    accuracy_matrix,
    earlier_score,
    gains,
    measure_of,
    recorded_scores,
    transfer_metrics,
)
from hf_incremental.evaluation.uncertainty import MEASURABLE_ROWS
from hf_incremental.label_counts import LabelCounts

ABSENT = "-"
# How far another device or precision may move a score, relatively.
JITTER = 0.005
ROWS_BY_LABEL = "With each task, give such rows of the old and the new data as --eval, or as eval_dataset in Python."
ROWS_HELD_OUT = (
    "Without labels, evaluation rows belong to no task and are only scored together. Each task's own score needs "
    "held-out rows, which takes fine-tuning with replay."
)
HOW_TO_MEASURE = (
    "Retention is measured only on rows that were not trained on. {} To check a model now, run: hf-incremental "
    "evaluate --model NEW --baseline OLD --data ROWS"
)


class Metric(NamedTuple):
    name: str
    value: str
    meaning: str


class LostLabel(NamedTuple):
    label: str
    rows: int
    before: float
    after: float
    confused_with: list[tuple[str, int]]


class Report:
    def __init__(self, name: str, manifest: Mapping[str, Any]) -> None:
        self.name, self._manifest, self.history = name, manifest, manifest["tasks"]
        self.measure, self.scores = measure_of(self.history), recorded_scores(self.history)
        self.labels = manifest["labels"]
        self.is_loss = self.measure == "loss" if self.measure else not self.labels
        self.measure_name = MEASURES.get(self.measure or "", "score")
        self.learned = range(1, len(self.history) + 1)
        self.columns = range(0 if any(0 in row for row in self.scores.values()) else 1, self.learned.stop)
        self.overall, self.changes = overall_scores(self.history), changes(self.history, manifest.get("edits", []))
        pooled = (pooled_score(self.history[n - 1], n, row.get(n)) for n, row in self.scores.items())
        is_measured = any(one and one.rows >= MEASURABLE_ROWS for one in pooled)
        # A long history keeps only its later rows whole.
        whole = (n for n in self.scores if is_measured and "earlier" not in self.history[n - 1]["retention"])
        self.matrix = {n: self.scores[n] for n in whole}
        self.matrix_columns = sorted({task for row in self.matrix.values() for task in row})

    def as_json(self) -> dict[str, Any]:
        tasks = [{"task": number} | entry for number, entry in enumerate(self.history, 1)]
        return finite(
            {"model": self.name, "method": self._manifest["method"], "task_type": self._manifest["task"]}
            | {"measure": self.measure, "figures": transfer_metrics(self.history)}
            | {"matrix": accuracy_matrix(self.history), "tasks": tasks, "notes": self.warnings() + self.notes()}
            | {"overall": [one._asdict() for one in self.overall.values()], "edits": self._manifest.get("edits", [])}
            | {"labels": as_figures(self.label_counts)}
        )

    def headlines(self) -> list[Metric]:
        """The latest score on evaluation rows, and any later one on held-out rows."""
        latest = {one.source: one for one in self.overall.values()}
        if drift := self.drift():
            meaning = f"In task {len(self.history)}, {changed_answers(drift)}."
            return [Metric("General answers changed", f"{drift['changed']:.0%}", meaning), *self._overall(latest)]
        if not latest and self.labels:
            return [Metric("Overall score", "not measured", f"That takes {MEASURABLE_ROWS} or more rows in --eval.")]
        return self._overall(latest)

    def _overall(self, latest: dict[str, Overall]) -> list[Metric]:
        first = latest[EVALUATION].task if EVALUATION in latest else 0
        return [
            Metric(
                f"Overall {MEASURES[one.measure]}",
                one.shown,
                self._basis(one) + f" Likely {one.likely}." * bool(one.likely),
            )
            for one in sorted(latest.values())
            if one.task >= first
        ]

    @property
    def label_counts(self) -> dict[str, LabelCounts]:
        found = self.history[self._labelled_task - 1]["by_label"] if self._labelled_task else {}
        return {label: LabelCounts(*counts) for label, counts in found.items()}

    def label_legend(self) -> str:
        return f"The weakest first. {self._basis(self.overall[self._labelled_task])}" if self._labelled_task else ""

    @property
    def _labelled_task(self) -> int:
        return max((number for number in self.overall if "by_label" in self.history[number - 1]), default=0)

    def _basis(self, one: Overall) -> str:
        since = len(self.changes) - 1 - [change.task for change in self.changes].index(one.task)
        when = f"after task {one.task}{f' on {one.date}' if one.date else ''}"
        counts = self.history[one.task - 1].get("by_label", {}).values()
        shown = sum(bool(rows) for rows, *_ in counts)
        scope = f" of {_counted(shown, 'label')}" if one.measure == "accuracy" and 0 < shown < len(self.labels) else ""
        return f"On {one.basis}{scope}, {when}" + (f", {_counted(since, 'change')} ago." if since else ".")

    def score(self, value: float | None) -> str:
        return ABSENT if value is None else f"{value:.4g}" if self.is_loss else f"{100 * value:.1f}"

    def description(self) -> str:
        method = "the SSFN head" if self._manifest["method"] == "ssfn" else "fine-tuning"
        labels = [_counted(len(self.labels), "label")] if self.labels else []
        return ", ".join([self._manifest["task"], *labels, f"{_counted(len(self.history), 'task')} by {method}"])

    def metrics(self) -> list[Metric]:
        """Those of the transfer metrics that the history can give."""
        found, last = transfer_metrics(self.history), self.scores.get(len(self.history), {})
        earlier = _counted(len(gains(self.history)), "earlier task")

        def metric(name: str, key: str, meaning: str, sign: str = "", unit: str = "%") -> Metric | None:
            if key not in found:
                return None
            value = f"{found[key]:{sign}z.4g}" if self.is_loss else f"{100 * found[key]:{sign}z.1f}{unit}"
            return Metric(name, value, meaning)

        mean = f"The mean over {_counted(len(last), 'task')}, each counting the same."
        shown = [
            metric(f"Average {self.measure_name}", f"average_{self.measure}", mean),
            metric("Forgetting", "forgetting", f"The mean lost by {earlier}, from the best score.", "", " points"),
            metric("Backward transfer", "backward_transfer", f"The mean gained by {earlier}.", "+", " points"),
            metric(
                "Forward transfer", "forward_transfer", "The mean score before learning, which is 0 for new labels."
            ),
        ]
        return list(filter(None, shown)) if self.matrix else []

    def task_table(self) -> dict[str, list[str]]:
        """By columns, without those that would be empty."""
        rows = [self._task_row(number, entry) for number, entry in enumerate(self.history, 1)]
        columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
        return {name: cells for name, cells in columns.items() if set(cells) != {ABSENT}}

    def task_legend(self) -> str:
        unit, shown = "" if self.is_loss else " in percent", self.task_table()
        meanings = {
            "Old after": "Old is on all earlier tasks' rows, before and after the task.",
            "Learned": "Learned is the task's own score just after it.",
            "Now": "Now is its latest.",
            "Eval after": "Eval is the loss on all of the task's evaluation rows.",
        }
        told = [meaning for column, meaning in meanings.items() if column in shown]
        return " ".join([f"Scores are {self.measure_name}{unit}.", *told])

    def lost_labels(self) -> dict[int, list[LostLabel]]:
        """For each task that compared labels, those that fell, the worst first."""
        found = {}
        for number, entry in enumerate(self.history, 1):
            listed = (entry.get("retention") or {}).get("worst_labels")
            if listed is not None:
                fell = [_lost_label(label) for label in listed if label["after"] < (label["before"] or 0)]
                found[number] = sorted(fell, key=lambda label: label.after - label.before)
        return found

    def shutoff(self) -> dict[str, Any] | None:
        """Of the latest task that used it."""
        used = [entry["shutoff"] | {"task": n} for n, entry in enumerate(self.history, 1) if entry.get("shutoff")]
        return used[-1] if used else None

    def drift(self) -> dict[str, Any] | None:
        """Of a chat model, in its latest task."""
        return self.history[-1].get("drift") if self.history else None

    def warnings(self) -> list[str]:
        held = [(entry.get("forgetting") or {}).get("held") for entry in self.history]
        exceeded = [number for number, outcome in enumerate(held, 1) if outcome is False]
        return [f"The limit on forgetting was exceeded in {_tasks(exceeded)}."] if exceeded else []

    def notes(self) -> list[str]:
        """What the matrix and its metrics lack, and what a reader could misread in them."""
        notes, last = list[str](), self.scores.get(len(self.history), {})
        advice = HOW_TO_MEASURE.format(ROWS_BY_LABEL if self.labels else ROWS_HELD_OUT)
        if unmeasured := [number for number in self.learned if number not in self.scores]:
            what = "Nothing was measured" if self.labels else "No task was scored on its own"
            notes.append(f"{what} in {_tasks(unmeasured)}. {advice}")
        if self.scores and not self.matrix:
            return [*notes, f"No task was scored on {MEASURABLE_ROWS} or more rows, so transfer is not measured."]
        if last and (absent := [task for task in self.columns if task not in last]):
            how = "" if unmeasured else f" {advice}"
            notes.append(f"The metrics leave out {_tasks(absent)}, for lack of rows to measure on.{how}")
        if broken := sorted(last.keys() - {len(self.history)} - gains(self.history).keys()):
            notes.append(f"Forgetting and backward transfer leave out {_tasks(broken)}, where scores have a gap.")
        if changed := self._rows_changed():
            notes.append(
                f"The scored rows changed, or the model was edited, before {_tasks(changed)}, so the matrix can step "
                "there without any forgetting. Forgetting and backward transfer compare only scores on the same rows."
            )
        return notes

    def _rows_changed(self) -> list[int]:
        latest: dict[int, Score] = {}
        changed = []
        for learned, row in self.matrix.items():
            previous = self.matrix.get(learned - 1, {})
            if any(_differ(latest[task], one, task in previous) for task, one in row.items() if task in latest):
                changed.append(learned)
            latest |= row
        return changed

    def _task_row(self, number: int, entry: Mapping[str, Any]) -> dict[str, str]:
        row, last = self.scores.get(number, {}), self.scores.get(len(self.history), {})
        old, overall = earlier_score(entry, number), pooled_score(entry, number, row.get(number))
        before, after = (old.before, old.after) if old and old.before is not None else (None, None)
        evaluation = entry.get("evaluation", {})
        return {
            "Task": f"{number}{' (prepared)' if entry.get('prepared') else ''}",
            "Rows": f"{entry['rows']:,}",
            "New labels": f"{len(entry['labels_added']):,}" if self.labels else ABSENT,
            "Rows kept": f"{entry['replay_rows']:,}",
            "Old before": self.score(before),
            "Old after": self.score(after),
            "Learned": self.score(row[number].after if number in row else None),
            "Now": self.score(last[number].after if number in last else None),
            "Eval before": self.score(evaluation.get("loss_before")),
            "Eval after": self.score(evaluation.get("loss")),
            "Limit": _limit(entry.get("forgetting") or {}),
            "Measured on": overall.basis if overall else _evaluated(evaluation),
        }


def _differ(earlier: Score, later: Score, adjacent: bool) -> bool:
    """Other rows show in their number or source, or in another score for what should be the same model."""
    stepped = adjacent and later.before is not None and not isclose(earlier.after, later.before, rel_tol=JITTER)
    return stepped or (earlier.rows, earlier.source) != (later.rows, later.source)


def _lost_label(label: Mapping[str, Any]) -> LostLabel:
    confusions = sorted(label["confused_with"].items(), key=lambda pair: -pair[1])
    return LostLabel(label["label"], label["rows"], label["before"], label["after"], confusions)


def _evaluated(evaluation: Mapping[str, Any]) -> str:
    return _rows(evaluation["rows"], "evaluation rows") if "loss" in evaluation else "nothing"


def _rows(count: int, source: str) -> str:
    return f"{count:,} {source.replace('rows', 'row') if count == 1 else source}"


def _limit(forgetting: Mapping[str, Any]) -> str:
    if forgetting.get("limit") is None:
        return ABSENT
    outcome = {True: "held", False: "exceeded", None: "unchecked"}[forgetting["held"]]
    return f"{forgetting['limit']:g} {outcome}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _tasks(numbers: Iterable[int]) -> str:
    """Such as "tasks 1-3, 7"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"task{'s' * (not spans.isdecimal())} {spans}"


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value
