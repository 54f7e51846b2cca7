"""What the command tells a person."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_incremental.files.table import quoted


def tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


def counted(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def figure(measured: dict[str, Any]) -> tuple[str, str]:
    """The name of a task type's main figure, and its value."""
    rows = f"on {measured['rows']:,} rows"
    if "loss" in measured:
        return "Squared error", f"{measured['loss']:.4g} {rows}"
    return "Accuracy", f"{measured['accuracy']:.2%} {rows}" + (f", F1 {measured['f1']:.2%}" if "f1" in measured else "")


def summary(history: Sequence[dict[str, Any]], ssfn: bool, output: Path) -> str:
    task = history[-1]
    added, measured = task["labels_added"], task["evaluation"]
    lines = {
        "Labels added": f"{len(added):,}: {quoted(added)}" if added else "none",
        "Rows kept": f"{task['replay_rows']:,}" + " (raw data, stored in the checkpoint)" * bool(task["replay_rows"]),
    }
    for group in ("old", "new"):
        if f"{group}_accuracy" in measured:
            text = f"{measured[f'{group}_accuracy']:.1%} on {measured[f'{group}_rows']:,} rows"
            before = measured.get(f"{group}_accuracy_before")
            lines[f"Accuracy, {group}"] = text + ("" if before is None else f" ({before:.1%} before this task)")
    if "rows" not in measured:
        lines["Accuracy"] = "not measured: --eval takes rows that were not trained on"
    elif not measured.keys() & {"old_rows", "new_rows"}:
        lines.update([figure(measured)])
    if left_out := measured.get("trained_rows_left_out"):
        lines["Left out"] = f"{left_out:,} rows of --eval, which were trained on"
    method = "the SSFN head" if ssfn else "fine-tuning"
    title = f"Task {len(history)} learned from {counted(task['rows'])} by {method}, and saved to {output}"
    return "\n".join([title, *(f"  {name + ':':<15}{text}" for name, text in lines.items())])
