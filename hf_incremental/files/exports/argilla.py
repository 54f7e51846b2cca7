"""Argilla: records with nested responses, columns such as `topic.responses`, or version 1's `annotation`."""

from collections.abc import Iterable, Iterator
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.exports.answers import Answered, choose_question, names_other_column, set_answers
from hf_incremental.files.lists import parsed
from hf_incremental.files.table import Request, Row, Table, is_empty

RECORDS = "records.json"
_RESPONSES = ".responses"
_VERSION_1 = {"annotation", "annotation_agent", "status"}


def is_nested(record: dict[str, Any]) -> bool:
    return isinstance(record.get("fields"), dict) and isinstance(record.get("responses"), dict)


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    responses = {
        question + _RESPONSES: [one.get("value") for one in given if isinstance(one, dict)]
        for question, given in record["responses"].items()
        if isinstance(given, list)
    }
    return {**record["fields"], **record, **responses}


def wrote(table: Table, request: Request) -> bool:
    return bool(_questions(table))


def _questions(table: Table) -> dict[str, str]:
    """The column of each."""
    if set(table.columns) >= _VERSION_1:
        return {"annotation": "annotation"}
    return {name.removesuffix(_RESPONSES): name for name in table.columns if name.endswith(_RESPONSES)}


def settle(table: Table, request: Request) -> None:
    """Suggestions are a model's, and are not read."""
    columns, questions = table.columns, _questions(table)
    if not request.labelled or names_other_column(table, request, [*questions, *questions.values()]):
        return
    named = {column: question for question, column in questions.items()}.get(request.options.label_column or "")
    question = named or choose_question(table, request, {name: _sample(table, one) for name, one in questions.items()})

    def answered(rows: Iterable[Row]) -> Iterator[Answered]:
        for number, cells in rows:
            responses = _responses(dict(zip(columns, cells, strict=True)), questions[question], table.name, number)
            if (answers := [value for value, counts in responses if counts]) or not responses:
                yield number, cells, [one if isinstance(one, list) else [one] for one in answers]
            else:
                table.count("skipped discarded or unfinished records", f"row {number}")

    set_answers(table, request, "Argilla", question, answered(table.filled_rows()))


def _sample(table: Table, column: str) -> Any:
    index = table.columns.index(column)
    given = (parsed(cells[index]) for _, cells in table.ahead())
    return next((value for values in given if isinstance(values, list) for value in values if value), None)


def _responses(record: dict[str, Any], column: str, name: str, number: int) -> list[tuple[Any, bool]]:
    """Each value, and whether it was submitted. Where a response has no status of its own, the record's decides."""
    if is_empty(record[column]):
        return []
    if not column.endswith(_RESPONSES):
        return [(parsed(record[column]), record["status"] == "Validated")]
    values, statuses = parsed(record[column]), parsed(record.get(f"{column}.status"))
    if not isinstance(values, list):
        raise DataError(f"{name}, row {number}: {column!r} is not a readable list. Export it as JSON or Parquet.")
    if not isinstance(statuses, list) or len(statuses) != len(values):
        statuses = [None] * len(values)
    return [
        (value, status == "submitted" if status else record.get("status") not in ("pending", "discarded"))
        for value, status in zip(values, statuses, strict=True)
        if value is not None
    ]
