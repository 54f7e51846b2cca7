"""CSV, TSV, JSON, JSON Lines and plain text."""

import csv
import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.conll import has_entity_tags, read_conll
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.grids import HEADER_SEARCH_ROWS, Header, find_header, table_from_grid
from hf_incremental.files.roles import names_input
from hf_incremental.files.running_text import read_running_text
from hf_incremental.files.table import MAX_FIELD_CHARACTERS, Request, Row, Table

HEADER_CHARACTERS = 100_000
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"


def read_delimited(file: TextFile, request: Request) -> Table:
    separator, _ = _separator_and_header(file, request)
    return table_from_grid(file.name, _delimited_rows(file, separator), request)


def _separator_and_header(file: TextFile, request: Request) -> tuple[str, Header]:
    """The separator is the one between the column names. The rows cannot say, since texts are full of commas."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    top = [line[:HEADER_CHARACTERS] for line in islice(file.lines(), HEADER_SEARCH_ROWS)]
    headers = {
        separator: find_header(list(csv.reader(top, delimiter=separator, skipinitialspace=True)), request)
        for separator in SEPARATORS
    }
    separator, header = max(
        headers.items(), key=lambda item: (item[1].roles, len(item[1].names) > 1, -item[1].row, len(item[1].names))
    )
    return (separator if len(header.names) > 1 else NO_SEPARATOR), header


def _delimited_rows(file: TextFile, separator: str) -> Iterator[Row]:
    # Without strict, one stray quote swallows the rows after it.
    reader = csv.reader(file.lines(), delimiter=separator, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        problem = "text follows a closing quote" if "expected after" in str(error) else error
        raise DataError(
            f"{file.name}, row {number + 1}: not valid CSV ({problem}). "
            'Close every quoted text, and write a quote inside it twice ("").'
        ) from None


def read_tabbed(file: TextFile, request: Request) -> Table:
    return read_conll(file, request) if _holds_a_word_a_line(file, request) else read_delimited(file, request)


def _holds_a_word_a_line(file: TextFile, request: Request) -> bool:
    """CoNLL files are also saved as .txt and .tsv. A table of sentences has a header, and spaces or lists below it."""
    if request.target != "tags":
        return False
    _, header = _separator_and_header(file, request)
    below = islice(file.lines(), header.row + 1, HEADER_SEARCH_ROWS)
    if header.roles == 2 and any(" " in line.strip() or '["' in line for line in below):
        return False
    return request.labelled or has_entity_tags(file)


def read_plain(file: TextFile, request: Request) -> Table:
    """One text a line, unless columns are asked for: spreadsheets also save tables as .txt."""
    if request.running_text:
        return read_running_text(file)
    if _holds_a_word_a_line(file, request):
        return read_conll(file, request)
    if request.labelled or request.options.text_column:
        return read_delimited(file, request)
    return Table(file.name, ["text"], ((number, [line.rstrip("\n")]) for number, line in enumerate(file.lines(), 1)))


def read_unnamed(file: TextFile, request: Request) -> Table:
    """Standard input has no extension, so its first line says what it holds."""
    first, _ = file.first_lines()
    if first == "[" or first.removeprefix("[").lstrip().startswith("{"):
        return read_json(file, request)
    _, header = _separator_and_header(file, request)
    if (header.roles and not header.row) or request.labelled or request.options.text_column:
        return read_tabbed(file, request)
    table = read_plain(file, request)
    if table.columns == ["text"]:
        form = "running text" if table.continuous else "one text a line"
        table.notes.append(f"{file.name}: read as {form}. For a table, name its column with --text-column.")
    return table


def read_json(file: TextFile, request: Request) -> Table:
    """JSON Lines or one document, whatever the extension: `Dataset.to_json` writes lines into a .json file."""
    first, second = file.first_lines()
    if first.startswith("{") and first.endswith("}") and second:
        return _table_from_records(
            file.name, lambda: ((n, _parse(file, line, n)) for n, line in enumerate(file.lines(), 1) if line.strip())
        )
    document = _parse(file, "".join(file.lines()), 1) if first else []
    records = document if isinstance(document, list) else [document]
    if isinstance(document, dict) and not names_input(list(document), request):
        # An export's wrapper, such as {"data": [...]}.
        lists = [value for value in document.values() if isinstance(value, list)]
        records = lists[0] if len(lists) == 1 else records
    return _table_from_records(file.name, lambda: enumerate(records, 1))


def _parse(file: TextFile, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{file.name}, line {line}: not valid JSON ({error.msg}). Correct that line.") from None


def _table_from_records(name: str, read: Callable[[], Iterator[tuple[int, Any]]]) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in read():
            if not isinstance(record, dict | str):
                raise DataError(f'{name}, row {number}: not an object. Write it as {{"text": …, "label": …}}.')
            yield number, record if isinstance(record, dict) else {"text": record}

    # A pass of its own, since a key may first appear in the last record.
    columns = list({key: None for _, record in records() for key in record})
    return Table(name, columns, ((number, [record.get(key) for key in columns]) for number, record in records()))
