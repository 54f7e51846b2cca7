"""CSV and TSV, and text files whose extension leaves their form open."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice

from hf_incremental.errors import DataError
from hf_incremental.files.conll import has_entity_tags, read_conll
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.exports import rasa
from hf_incremental.files.grids import HEADER_SEARCH_ROWS, Header, find_header, table_from_grid
from hf_incremental.files.json_files import read_json
from hf_incremental.files.roles import column_key
from hf_incremental.files.running_text import read_running_text
from hf_incremental.files.table import MAX_FIELD_CHARACTERS, Request, Row, Table

HEADER_CHARACTERS = 100_000
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"


def read_delimited(file: TextFile, request: Request) -> Table:
    separator, _ = _separator_and_header(file, request)
    return table_from_grid(file.name, _delimited_rows(file, separator, request), request)


def _separator_and_header(file: TextFile, request: Request) -> tuple[str, Header]:
    """The separator is the one between the column names. The rows cannot say, since texts are full of commas."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    top = [line[:HEADER_CHARACTERS] for line in islice(file.lines(), HEADER_SEARCH_ROWS)]
    headers = {
        separator: find_header(list(_reader(top, separator, request, strict=False)), request)
        for separator in SEPARATORS
    }
    separator, header = max(
        headers.items(), key=lambda item: (item[1].roles, len(item[1].names) > 1, -item[1].row, len(item[1].names))
    )
    return (separator if len(header.names) > 1 else NO_SEPARATOR), header


def _reader(lines: Iterable[str], separator: str, request: Request, strict: bool) -> Iterator[list[str]]:
    quote = None if request.options.literal_quotes else '"'
    return csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict)


def _delimited_rows(file: TextFile, separator: str, request: Request) -> Iterator[Row]:
    # Without strict, one stray quote swallows the rows after it.
    reader = _reader(file.lines(), separator, request, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise DataError(
                f"{file.name}, row {number + 1}: a cell is over the limit of {csv.field_size_limit():,} characters. "
                "Shorten it, or close its quote."
            ) from None
        problem = "text follows a closing quote" if "expected after" in str(error) else error
        raise DataError(
            f"{file.name}, row {number + 1}: not valid CSV ({problem}). "
            'Close every quoted text, and write a quote inside it twice (""). '
            "If the file quotes nothing, pass --literal-quotes."
        ) from None


def read_tabbed(file: TextFile, request: Request) -> Table:
    return read_conll(file, request) if _holds_a_word_a_line(file, request) else read_delimited(file, request)


def _holds_a_word_a_line(file: TextFile, request: Request) -> bool:
    """CoNLL files are also saved as .txt and .tsv. A table of sentences has a header, and spaces or lists below it."""
    if request.target != "tags":
        return False
    _, header = _separator_and_header(file, request)
    below = islice(file.lines(), header.row + 1, HEADER_SEARCH_ROWS)
    if (header.roles == 2 or "annotationid" in map(column_key, header.names)) and any(
        " " in line.strip() or '["' in line for line in below
    ):
        return False
    return request.labelled or has_entity_tags(file)


def read_plain(file: TextFile, request: Request) -> Table:
    """One text a line, unless columns are asked for: spreadsheets also save tables as .txt."""
    if request.running_text:
        return read_running_text(file)
    if rasa.is_markdown(file):
        return rasa.read_markdown(file)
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
