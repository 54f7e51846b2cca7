"""JSON documents and JSON Lines."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.conversations import TURNS
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.exports import flat_record, rasa
from hf_incremental.files.roles import names_input
from hf_incremental.files.table import Request, Table, check_fits_in_memory

MAX_KEYS = 20_000


def read_json(file: TextFile, request: Request) -> Table:
    """JSON Lines or one document, whatever the extension: `Dataset.to_json` writes lines into a .json file."""
    first, second = file.first_lines()
    if first.startswith("{") and first.endswith("}") and second:
        table = _table_from_records(
            file.name, lambda: ((n, _parse(file, line, n)) for n, line in enumerate(file.lines(), 1) if line.strip())
        )
        return replace(table, row_name="line")
    check_fits_in_memory(file.name, file.size, "a JSON document")
    records = _records(_parse(file, "".join(file.lines()), 1), request) if first else []
    return _table_from_records(file.name, lambda: enumerate(records, 1))


def _records(document: Any, request: Request) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if (examples := rasa.json_examples(document)) is not None:
        return examples
    if flat_record(document) is not document:
        return [document]
    turns = next((document[key] for key in TURNS if isinstance(document.get(key), list) and document[key]), [None])
    if isinstance(turns[0], dict) and turns[0].keys() & {"role", "from"}:
        # A file of one conversation.
        return [document]
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and not names_input(list(document), request):
        # An export's wrapper, such as {"data": [...]}.
        return lists[0]
    # Column by column, as pandas writes by default. For a tagger, lists side by side are one sentence.
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return [{column: cells[row] for column, cells in document.items()} for row in values[0]]
    if request.target != "tags" and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]


def _parse(file: TextFile, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line, problem = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise DataError(f"{file.name}, line {line}: not valid JSON ({problem}). Correct that line.") from None


def _table_from_records(name: str, read: Callable[[], Iterator[tuple[int, Any]]]) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in read():
            if not isinstance(record, dict | str):
                raise DataError(f'{name}, row {number}: not an object. Write it as {{"text": …, "label": …}}.')
            yield number, flat_record(record) if isinstance(record, dict) else {"text": record}

    # A pass of its own, since a key may first appear in the last record.
    keys: dict[str, Any] = {}
    for number, record in records():
        keys.update(record)
        if len(keys) > MAX_KEYS:
            raise DataError(f"{name}, row {number}: over the limit of {MAX_KEYS:,} keys. Give every row the same keys.")
    columns = list(keys)
    return Table(name, columns, ((number, [record.get(key) for key in columns]) for number, record in records()))
