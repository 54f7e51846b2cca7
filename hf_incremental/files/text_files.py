"""CSV, TSV, JSON, JSON Lines and plain text."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import chardet
import clevercsv

from hf_incremental.errors import DataError
from hf_incremental.files.columns import TEXT, table_from_grid
from hf_incremental.files.table import Request, Row, Table

MAX_FIELD_CHARACTERS = 10_000_000
ENCODING_SAMPLE_BYTES = 4_000_000
SEPARATOR_SAMPLE_CHARACTERS = 20_000
# Left to choose among all code pages, a detector takes short Western texts for Baltic or Central European ones.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


class TextFile:
    """A seekable byte stream, decoded, that can be read from its start many times."""

    def __init__(self, name: str, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        sample = stream.read(ENCODING_SAMPLE_BYTES)
        self.encoding = (
            encoding
            or chardet.detect(sample, max_bytes=ENCODING_SAMPLE_BYTES, include_encodings=ENCODINGS, compat_names=False)[
                "encoding"
            ]
        )
        if self.encoding is None:
            raise DataError(f"{name} does not look like text. Save it as UTF-8, or name its encoding with --encoding.")
        try:
            self._text = io.TextIOWrapper(stream, self.encoding, newline=None)
        except LookupError:
            raise DataError(f"{name}: unknown --encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None

    def lines(self) -> Iterator[str]:
        self._text.seek(0)
        number = 0
        try:
            for number, line in enumerate(self._text, 1):
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError as error:
            raise DataError(
                f"{self.name}, after line {number}: not {self.encoding} text ({error}). "
                "Name its encoding with --encoding, such as --encoding cp1252."
            ) from None

    def start(self) -> str:
        sample = ""
        for line in self.lines():
            sample += line
            if len(sample) > SEPARATOR_SAMPLE_CHARACTERS:
                break
        return sample[:SEPARATOR_SAMPLE_CHARACTERS]


def read_delimited(file: TextFile, request: Request) -> Table:
    dialect = clevercsv.Detector().detect(file.start(), delimiters=[",", ";", "\t", "|"])
    # A file of one column has no separator, and its commas belong to the texts.
    separator = (dialect and dialect.delimiter) or "\x1f"
    return table_from_grid(file.name, _delimited_rows(file, separator), request.options)


def _delimited_rows(file: TextFile, separator: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    # Without strict, one stray quote swallows the rows after it.
    reader = csv.reader(file.lines(), delimiter=separator, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        raise DataError(
            f"{file.name}, row {number + 1}: not valid CSV ({error}). "
            'Close every quoted text, and write a quote inside it twice ("").'
        ) from None


def read_plain(file: TextFile, request: Request) -> Table:
    """One text a line, unless columns are asked for: spreadsheets also save tables as .txt."""
    if request.labelled or request.options.text_column:
        return read_delimited(file, request)
    return Table(file.name, ["text"], ((number, [line.rstrip("\n")]) for number, line in enumerate(file.lines(), 1)))


def read_unnamed(file: TextFile, request: Request) -> Table:
    """Standard input has no extension, so its first line says what it holds."""
    start = file.start().lstrip()
    if start.removeprefix("[").lstrip().startswith("{"):
        return read_json(file, request)
    header = [name.strip(' "') for name in start.partition("\n")[0].replace(";", ",").replace("\t", ",").split(",")]
    if TEXT.matches(header, None) or request.labelled or request.options.text_column:
        return read_delimited(file, request)
    table = read_plain(file, request)
    table.notes.append(f"{file.name}: read as one text a line. For a table, name its column with --text-column.")
    return table


def read_json_lines(file: TextFile, request: Request) -> Table:
    def records() -> Iterator[tuple[int, Any]]:
        return ((number, _parse(file, line, number)) for number, line in enumerate(file.lines(), 1) if line.strip())

    return _table_from_records(file.name, records)


def read_json(file: TextFile, request: Request) -> Table:
    """A list of records, alone or as the one list in an object. `Dataset.to_json` writes JSON Lines under this name."""
    first, second, *_ = [*file.start().split("\n", 2), ""]
    if first.startswith("{") and (second.startswith("{") or not second):
        return read_json_lines(file, request)
    document = _parse(file, "".join(file.lines()).rstrip() or "[]", 1)
    lists = [value for value in document.values() if isinstance(value, list)] if isinstance(document, dict) else []
    records = lists[0] if len(lists) == 1 else document
    if not isinstance(records, list):
        raise DataError(f'{file.name} holds no list of rows. Write it as [{{"text": …, "label": …}}, …].')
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
