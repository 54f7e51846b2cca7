"""The report for a terminal."""

import textwrap
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from hf_incremental.evaluation.report.characters import visible
from hf_incremental.evaluation.report.content import Report
from hf_incremental.evaluation.report.overview import DRIFT_COLUMNS, LABEL_COLUMNS, drift_table, label_table
from hf_incremental.evaluation.transfer import EVALUATION
from hf_incremental.label_counts import LabelCounts

WIDTH = 100
MATRIX_COLUMNS = 12
LONGEST_LABEL = 40
CONFUSIONS = 2
LISTED_LABELS = 20


def as_text(report: Report) -> str:
    tasks = report.task_table()
    parts = [
        [f"{report.name}: {report.description()}"],
        *(_wrapped(f"{one.name} {one.value}. {one.meaning}") for one in report.headlines()),
        *map(_wrapped, report.warnings()),
        label_lines(report.label_counts, report.label_legend(), "--html or --json"),
        drift_lines(report.drift() or {}),
        _history(report),
        _table(report.metrics(), left={0, 2}),
        *map(_wrapped, report.notes()),
        _table([list(tasks), *zip(*tasks.values(), strict=True)], left={0, len(tasks) - 1}),
        _wrapped(report.task_legend()) if report.scores else [],
        list(_matrix(report)),
        list(_lost_labels(report)),
        list(_shutoff(report)),
    ]
    return "\n\n".join("\n".join(map(visible, lines)) for lines in parts if any(lines))


def label_lines(counts: Mapping[str, LabelCounts], legend: str, others: str) -> list[str]:
    """`others` says where to find the labels that do not fit."""
    rows = [[_short(label), *cells] for label, *cells in label_table(counts)]
    more = [f"{len(rows) - LISTED_LABELS:,} more labels do at least as well. See {others}."] * (
        len(rows) > LISTED_LABELS
    )
    return [*_table([LABEL_COLUMNS, *rows[:LISTED_LABELS]], left={0, 4}), *more, *_wrapped(legend)] if rows else []


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, break_on_hyphens=False)


def _history(report: Report) -> list[str]:
    rows = [["Date", "Change", "Rows", "Overall", "Labels and note"]]
    for change in report.changes:
        overall, labels = report.overall.get(change.task or 0), ", ".join(map(_short, change.labels[:2]))
        labels = f"{len(change.labels):,} labels" if len(change.labels) > 2 else labels
        labels = (
            f"added {labels}" if change.task and labels else labels + (f" -> {_short(change.to)}" if change.to else "")
        )
        remark = "; ".join(filter(None, [labels, change.note and f'"{change.note}"']))
        mark = "*" if overall and overall.source != EVALUATION else " "
        rows.append([change.date or "-", change.what, change.rows, overall.shown + mark if overall else "", remark])
    return _table(rows, left={0, 1, 2, 4}) + ["* On held-out rows."] * any(row[3].endswith("*") for row in rows)


def _matrix(report: Report) -> Iterator[str]:
    if len(report.matrix) < 2:
        return
    if len(report.matrix_columns) > MATRIX_COLUMNS:
        yield "The matrix of all scores is too wide to show here. See --html or --json."
        return
    rows = [
        [str(learned), *(report.score(row[task].after) if task in row else "" for task in report.matrix_columns)]
        for learned, row in report.matrix.items()
    ]
    yield from _table([["After task", *(f"On {task}" for task in report.matrix_columns)], *rows], left={0})


def _lost_labels(report: Report) -> Iterator[str]:
    lost = report.lost_labels()
    if not (lost and report.matrix) or len(report.columns) == 1:
        return
    task = max(lost)
    if not lost[task]:
        yield f"No measured label lost accuracy in task {task}."
        return
    rows = [[f"Lost most in task {task}", "Rows", "Before", "After", "Now confused with"]]
    for label in lost[task]:
        others = [f"{_short(name)} ({count:,})" for name, count in label.confused_with[:CONFUSIONS]]
        scores = [f"{100 * score:.1f}" for score in (label.before, label.after)]
        rows.append([_short(label.label), f"{label.rows:,}", *scores, ", ".join(others) or "no new label"])
    yield from _table(rows, left={0, 4})


def _shutoff(report: Report) -> Iterator[str]:
    if shutoff := report.shutoff():
        shares = (shutoff.get("layers") or {}).values()
        spread = f", from {min(shares):.0%} to {max(shares):.0%} of a layer" if shares else ""
        held = f"{shutoff['share']:.0%} of the weights with any importance"
        yield f"In task {shutoff['task']}, shut-off held {held}{spread}."


def drift_lines(drift: Mapping[str, Any]) -> list[str]:
    """A chat model's drift by kind of request, and the answers that moved most."""
    lines = _table([DRIFT_COLUMNS, *rows], left={0}) if (rows := drift_table(drift)) else []
    for one in drift.get("worst", ()):
        lines += ["", one["request"], f"  Before: {one['before']}", f"  After:  {one['after']}"]
    return list(map(visible, lines))


def _short(label: str) -> str:
    """Long names tend to differ at one end or the other."""
    half = LONGEST_LABEL // 2
    return label if len(label) <= LONGEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"


def _table(rows: Sequence[Sequence[str]], left: Collection[int]) -> list[str]:
    """Columns are aligned right, apart from those in `left`."""
    cells = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        space = " " * (widths[index] - _width(cell))
        return cell + space if index in left else space + cell

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]


def _width(text: str) -> int:
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)
