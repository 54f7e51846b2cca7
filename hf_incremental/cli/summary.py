"""What the command tells a person."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from hf_incremental.evaluation.history import verdict
from hf_incremental.evaluation.report.changes import row_counts
from hf_incremental.evaluation.report.text import drift_lines
from hf_incremental.evaluation.uncertainty import likely_range
from hf_incremental.files.table import quoted
from hf_incremental.label_counts import LabelCounts

LISTED_ROWS = 10
SHOWN_CHARACTERS = 70


def tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


def counted(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def figure(measured: dict[str, Any]) -> tuple[str, str]:
    """The name of a task type's main figure, and its value."""
    rows = f"on {measured['rows']:,} rows"
    if "tokens" in measured:
        return "Loss", f"{measured['loss']:.4f} nats a token, {rows}"
    if "loss" in measured:
        return "Squared error", f"{measured['loss']:.4g} {rows}"
    return "Accuracy", f"{measured['accuracy']:.2%} {rows}" + (f", F1 {measured['f1']:.2%}" if "f1" in measured else "")


def each_f1(counts: Mapping[str, LabelCounts]) -> str:
    """The weakest labels first."""
    parts = [f"{label!r} {one.f1:.1%}" for label, one in sorted(counts.items(), key=lambda item: item[1].f1)]
    return ", ".join(parts[:LISTED_ROWS]) + f", and {len(parts) - LISTED_ROWS:,} more" * (len(parts) > LISTED_ROWS)


def summary(history: Sequence[dict[str, Any]], ssfn: bool, output: Path, wrong: Iterable[dict[str, Any]] = ()) -> str:
    """`wrong` are some of the corrected rows that the model still gets wrong."""
    task = history[-1]
    added, measured = task["labels_added"], task["evaluation"]
    lines = {"Labels added": f"{len(added):,}: {quoted(added)}" if added else "none"}
    lines = (
        {}
        if task.get("prepared") or "loss" in measured or task.get("retention", {}).get("measure") == "loss"
        else lines
    )
    lines = _changes(task, wrong) | lines
    lines["Rows kept"] = f"{task['replay_rows']:,}" + " (raw data, stored in the checkpoint)" * bool(
        task["replay_rows"]
    )
    if held_out := task.get("rows_set_aside"):
        lines["Held out"] = f"{counted(held_out)}, not trained on, to measure what later tasks forget"
    if unlabeled := task.get("rows_unlabeled"):
        alike = task.get("unlabeled_left_out")
        lines["Unlabelled"] = counted(unlabeled) + (f", less {alike:,} that look like the new labels" if alike else "")
    if task.get("prepared"):
        if not task["rows"] and not task["replay_rows"]:
            lines["Note"] = "without --data, most protection comes from the next task's rows"
        return _listed(f"Prepared from {counted(task['rows'])} with no weight changed, and saved to {output}", lines)
    if measured.keys() >= {"old_accuracy", "new_accuracy"}:
        lines["Accuracy"] = f"{measured['accuracy']:.1%} on {measured['rows']:,} rows" + _likely(
            measured["accuracy"], measured["rows"]
        )
    for group, (key, name) in product(("old", "new"), (("accuracy", "Accuracy"), ("f1", "F1"))):
        if f"{group}_{key}" in measured:
            text = f"{measured[f'{group}_{key}']:.1%} on {measured[f'{group}_rows']:,} rows"
            before = measured.get(f"{group}_{key}_before")
            text += _likely(measured[f"{group}_{key}"], measured[f"{group}_rows"]) if key == "accuracy" else ""
            lines[f"{name}, {group}"] = text + ("" if before is None else f" ({before:.1%} before this task)")
    if "f1" in measured and task.get("by_label"):
        lines["F1 of each"] = each_f1({label: LabelCounts(*one) for label, one in task["by_label"].items()})
    if "rows" not in measured:
        lines["Evaluation"] = "not measured: --eval takes rows that were not trained on"
    elif not measured.keys() & {"old_rows", "new_rows"}:
        name, text = figure(measured)
        lines[name] = text + (f" ({measured['loss_before']:.4g} before this task)" if "loss_before" in measured else "")
    if left_out := measured.get("trained_rows_left_out"):
        lines["Left out"] = f"{counted(left_out)} of --eval that the model was trained on"
    # An SSFN head stores no rows, so the line on --eval has said all that there is to say.
    if (forgetting := verdict(history)) and not (ssfn and "rows" not in measured):
        lines["Forgetting"] = forgetting
    drift = ["", *drift_lines(task["drift"])] if "drift" in task else []
    method = "the SSFN head" if ssfn else "fine-tuning"
    title = f"Task {len(history)} learned from {counted(task['rows'])} by {method}, and saved to {output}"
    return "\n".join([_listed(title, lines), *drift])


def _changes(task: dict[str, Any], wrong: Iterable[dict[str, Any]]) -> dict[str, str]:
    if not task.keys() & {"rows_known", "rows_corrected", "rows_skipped"}:
        return {}
    lines, corrected = {"Rows": row_counts(task)}, task.get("rows_corrected", 0)
    if (right := task.get("corrections_right")) is not None:
        lines["Corrections"] = f"the model now gets {right:,} of {corrected:,} right" + ". Still wrong:" * (
            right < corrected
        )
        shown = [f"{shown_input(row)!r} should be {row['label']!r}" for row in wrong]
        more = [f"and {corrected - right - len(shown):,} more"] * (corrected - right > len(shown))
        lines["Corrections"] += "".join(f"\n    {line}" for line in shown + more)
    advice = [
        f"{label!r} has {counted(left)} left. Once they are corrected too"
        if left
        else f"{label!r} has no rows left. So that no stale row brings it back"
        for label, left in task.get("labels_left", {}).items()
    ]
    if advice:
        lines["To retire"] = "\n    ".join(f"{text}, retire it with `forget --label`." for text in advice[:LISTED_ROWS])
    return lines


def shown_input(row: dict[str, Any]) -> str:
    """The start of a text, or the name of a file."""
    value = next(iter(row.values()))
    text = (
        " ".join(value)
        if isinstance(value, list)
        else value.get("path") or "a file"
        if isinstance(value, dict)
        else value
    )
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


def _likely(share: float, rows: int) -> str:
    return f", likely {found}" if (found := likely_range(share, rows)) else ""


def _listed(title: str, lines: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name + ':':<15}{text}" for name, text in lines.items())])
