"""Label Studio: tasks with nested annotations (JSON), or a row for each annotation (JSON-MIN, CSV and TSV)."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.exports.answers import Answered, choose_question, names_other_column, set_answers
from hf_incremental.files.lists import parsed, unwrapped
from hf_incremental.files.roles import LABEL, TARGET_ROLES, find_inputs
from hf_incremental.files.table import Request, Row, Table, is_empty

COLUMNS = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement", "history"}

Annotation = dict[str, list[Any]]
"""The values that were given for each question."""


def is_nested(record: dict[str, Any]) -> bool:
    annotations = record.get("annotations")
    has_results = isinstance(annotations, list) and all(
        isinstance(one, dict) and "result" in one for one in annotations
    )
    return has_results and isinstance(record.get("data"), dict)


def flattened(task: dict[str, Any]) -> dict[str, Any]:
    return {**task["data"], **task}


def wrote(table: Table, request: Request) -> bool:
    return _has_tasks(table) or {"annotation_id", "annotator"} <= set(table.columns)


def _has_tasks(table: Table) -> bool:
    columns = table.columns
    return "annotations" in columns and any(is_nested(dict(zip(columns, row, strict=True))) for _, row in table.ahead())


def settle(table: Table, request: Request) -> None:
    if request.labelled:
        (_settle_tasks if _has_tasks(table) else _settle_rows)(table, request)


def _settle_tasks(table: Table, request: Request) -> None:
    """Drafts and a model's predictions stand under other keys, and are not read."""
    index = table.columns.index("annotations")
    # Any task may hold a question's first answer, and a JSON document is in memory anyway.
    tasks = [(number, cells, _annotations(cells[index], f"{table.name}, row {number}")) for number, cells in table.rows]
    table.rows = ((number, cells) for number, cells, _ in tasks)
    questions = {name: values for *_, annotations in tasks for one in annotations for name, values in one.items()}
    if names_other_column(table, request, questions):
        return
    question = choose_question(table, request, questions)

    def answered() -> Iterator[Answered]:
        for number, cells, annotations in tasks:
            if cells[index] and not annotations:
                table.count("skipped cancelled or rejected tasks", f"row {number}")
            else:
                yield number, cells, [unwrapped(one.get(question, [])) for one in annotations]

    set_answers(table, request, "Label Studio", question, answered())


def _annotations(cell: Any, where: str) -> list[Annotation]:
    """Those that count: the ground truth if there is one, and none that was skipped or that a reviewer rejected."""
    annotations = cell or []
    if not isinstance(annotations, list) or not all(
        isinstance(one, dict) and isinstance(one.get("result") or [], list) for one in annotations
    ):
        raise DataError(f"{where}: `annotations` is not a list of objects with a `result`. Export it again.")
    kept = [one for one in annotations if not (one.get("was_cancelled") or one.get("skipped"))]
    kept = [one for one in kept if one.get("last_action") != "rejected"]
    return [_by_question(one.get("result") or []) for one in [one for one in kept if one.get("ground_truth")] or kept]


def _by_question(results: list[Any]) -> Annotation:
    values: Annotation = {}
    for result in results:
        # A relation has neither.
        if isinstance(result, dict) and "from_name" in result and "value" in result:
            values.setdefault(str(result["from_name"]), []).append(result["value"])
    return values


def _settle_rows(table: Table, request: Request) -> None:
    """These forms leave out cancelled annotations, and do not tell questions from imported columns."""
    columns, role, chosen = table.columns, TARGET_ROLES.get(request.target, LABEL), request.options.label_column
    inputs = find_inputs(Table(table.name, columns, iter([])), request)
    others = [index for index, name in enumerate(columns) if index not in inputs and name not in {*COLUMNS, ""}]
    index = others[0] if len(others) == 1 and not chosen else role.find(table, chosen)
    annotation = columns.index("annotation_id")
    task = [*inputs, *([columns.index("id")] if "id" in columns else [])]

    def answered(rows: Iterable[Row]) -> Iterator[Answered]:
        for _, group in groupby(rows, lambda row: [row[1][position] for position in task]):
            first, *rest = group
            answers = [cells[index] for _, cells in (first, *rest) if not is_empty(cells[annotation])]
            yield *first, [_answer(cell) for cell in answers]

    set_answers(table, request, "Label Studio", columns[index], answered(table.filled_rows()))


def _answer(cell: Any) -> list[Any]:
    """A lone choice is written bare, so its commas separate nothing."""
    value = [] if is_empty(cell) else unwrapped(parsed(cell))
    return value if isinstance(value, list) else [value]
