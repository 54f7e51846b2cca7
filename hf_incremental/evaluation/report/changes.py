"""All changes of a checkpoint, in their order."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hf_incremental.evaluation.transfer import History

_KINDS = {
    "forget": "Forgot rows",
    "retire": "Retired",
    "rename": "Renamed",
    "merge_labels": "Merged",
    "merge": "Merged models",
    "calibrate": "Calibrated",
    "rebuild": "Rebuilt the state",
}


class Change(NamedTuple):
    date: str | None
    """Format 1 kept none."""
    what: str
    task: int | None
    rows: str
    labels: list[str]
    """Those that a task added, or that an edit is about."""
    to: str | None
    note: str | None


def changes(tasks: History, edits: Sequence[Mapping[str, Any]]) -> list[Change]:
    found = [((number, 0), _task(number, task)) for number, task in enumerate(tasks, 1)]
    found += [((edit["after"], 1), _edit(edit)) for edit in edits]
    return [change for _, change in sorted(found, key=lambda pair: pair[0])]


def row_counts(task: Mapping[str, Any]) -> str:
    known, corrected, skipped = (task.get(f"rows_{kind}", 0) for kind in ("known", "corrected", "skipped"))
    if not (known or corrected or skipped):
        return f"{task['rows']:,} new"
    counts = f"{task['rows'] - corrected:,} new, {known:,} known, {corrected:,} corrected"
    return counts + (f", {skipped:,} of retired labels left out" if skipped else "")


def _task(number: int, task: Mapping[str, Any]) -> Change:
    what = f"Task {number}{' (prepared)' if task.get('prepared') else ''}"
    return Change(task.get("date"), what, number, row_counts(task), task["labels_added"], None, task.get("note"))


def _edit(edit: Mapping[str, Any]) -> Change:
    rows, labels = f"{edit['rows']:,} removed" if "rows" in edit else "", [edit["label"]] if "label" in edit else []
    return Change(edit.get("date"), _KINDS[edit["kind"]], None, rows, labels, edit.get("to"), edit.get("note"))
