"""What the command tells a person."""

import sys
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from hf_incremental.evaluation.history import verdict
from hf_incremental.evaluation.report.text import drift_lines
from hf_incremental.files.table import quoted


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


def summary(history: Sequence[dict[str, Any]], ssfn: bool, output: Path) -> str:
    task = history[-1]
    added, measured = task["labels_added"], task["evaluation"]
    lines = {"Labels added": f"{len(added):,}: {quoted(added)}" if added else "none"}
    lines = (
        {}
        if task.get("prepared") or "loss" in measured or task.get("retention", {}).get("measure") == "loss"
        else lines
    )
    lines["Rows kept"] = f"{task['replay_rows']:,}" + " (raw data, stored in the checkpoint)" * bool(
        task["replay_rows"]
    )
    if held_out := task.get("rows_set_aside"):
        lines["Held out"] = f"{counted(held_out)}, not trained on, to measure what later tasks forget"
    if task.get("prepared"):
        if not task["rows"] and not task["replay_rows"]:
            lines["Note"] = "without --data, most protection comes from the next task's rows"
        return _listed(f"Prepared from {counted(task['rows'])} with no weight changed, and saved to {output}", lines)
    for group, (key, name) in product(("old", "new"), (("accuracy", "Accuracy"), ("f1", "F1"))):
        if f"{group}_{key}" in measured:
            text = f"{measured[f'{group}_{key}']:.1%} on {measured[f'{group}_rows']:,} rows"
            before = measured.get(f"{group}_{key}_before")
            lines[f"{name}, {group}"] = text + ("" if before is None else f" ({before:.1%} before this task)")
    if "rows" not in measured:
        lines["Evaluation"] = "not measured: --eval takes rows that were not trained on"
    elif not measured.keys() & {"old_rows", "new_rows"}:
        name, text = figure(measured)
        lines[name] = text + (f" ({measured['loss_before']:.4g} before this task)" if "loss_before" in measured else "")
    if left_out := measured.get("trained_rows_left_out"):
        lines["Left out"] = f"{left_out:,} rows of --eval, which were trained on"
    if forgetting := verdict(history):
        lines["Forgetting"] = forgetting
    drift = ["", *drift_lines(task["drift"])] if "drift" in task else []
    method = "the SSFN head" if ssfn else "fine-tuning"
    title = f"Task {len(history)} learned from {counted(task['rows'])} by {method}, and saved to {output}"
    return "\n".join([_listed(title, lines), *drift])


def _listed(title: str, lines: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name + ':':<15}{text}" for name, text in lines.items())])
