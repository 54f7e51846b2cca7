"""Find the header of a grid of cells, and the input and label columns in it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.table import Row, Table, cell_text, is_empty, quoted
from hf_incremental.read_options import ReadOptions

HEADER_SEARCH_ROWS = 30


@dataclass(frozen=True)
class Role:
    """What a column is for, with its obvious names in groups of falling preference."""

    name: str
    obvious: tuple[str, ...]

    def matches(self, columns: Sequence[str], chosen: str | None) -> list[int]:
        if chosen in columns:
            return [index for index, column in enumerate(columns) if column == chosen]
        for group in [_key(chosen)] if chosen else self.obvious:
            if found := [index for index, column in enumerate(columns) if _key(column) in group.split()]:
                return found
        return []

    def find(self, table: Table, chosen: str | None) -> int:
        found = self.matches(table.columns, chosen)
        flag = f"--{self.name}-column"
        if not found:
            missing = f"column {chosen!r}" if chosen else f"obvious {self.name} column"
            raise DataError(
                f"{table.name} has no {missing}. Its columns are {quoted(table.columns)}. "
                f"Name the {self.name} column with {flag}, or add a header row if there is none."
            )
        if len(found) > 1:
            raise DataError(
                f"{table.name} has several possible {self.name} columns: {quoted(table.columns[i] for i in found)}. "
                f"Choose one with {flag}, after renaming it if they share a name."
            )
        if not chosen and _key(table.columns[found[0]]) != self.name:
            table.notes.append(f"{table.name}: took {table.columns[found[0]]!r} as the {self.name} column.")
        return found[0]


TEXT = Role("text", ("text", "texts sentence utterance message query question review comment content body input tweet"))
# Data sets that have both keep the names in label_text and bare ids in label.
LABEL = Role(
    "label",
    ("labeltext labelname", "label", "labels class category intent target sentiment topic tag tags", "score rating"),
)


def _key(column: str) -> str:
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", column).casefold())


def find_input(table: Table, options: ReadOptions) -> int:
    """The column that the model reads. A lone image or audio column wins over its captions."""
    if len(table.media) == 1 and not options.text_column:
        return table.columns.index(next(iter(table.media)))
    return TEXT.find(table, options.text_column)


def roles_named(columns: Sequence[str], options: ReadOptions) -> int:
    return bool(TEXT.matches(columns, options.text_column)) + bool(LABEL.matches(columns, options.label_column))


@dataclass(frozen=True)
class Header:
    row: int
    """Counted from 0."""
    names: list[str]
    roles: int
    """How many of the text and label columns it names."""


def find_header(top: Sequence[list[Any]], options: ReadOptions) -> Header:
    """The first row that names the text and label columns, or failing that the one that looks most like a header."""
    rows = [[cell_text(cell).strip() for cell in cells] for cells in top] or [[]]
    headers = [Header(row, names, roles_named(names, options)) for row, names in enumerate(rows)]
    # A title is seldom as wide as its table. Below that width, one name is too little: it may be the label "question".
    widest = max(headers, key=lambda header: sum(map(bool, header.names)))
    named = [header for header in headers if header.roles > (header.row > widest.row)]
    return max(named, key=lambda header: header.roles, default=widest)


def table_from_grid(name: str, grid: Iterator[Row], options: ReadOptions) -> Table:
    """Split the rows of a CSV file or a sheet into a title, the header and the data."""
    top = list(islice(grid, HEADER_SEARCH_ROWS))
    header = find_header([cells for _, cells in top], options)
    columns = header.names if any(header.names) else []
    table = Table(name, columns, _fit(name, chain(top[header.row + 1 :], grid), len(columns)))
    if header.row:
        table.notes.append(f"{name}: took row {header.row + 1} as the header and skipped the rows above it.")
    return table


def _fit(name: str, rows: Iterator[Row], width: int) -> Iterator[Row]:
    for number, cells in rows:
        if cells and len(cells) != width:
            if not all(map(is_empty, cells[width:])):
                raise DataError(
                    f"{name}, row {number}: {len(cells)} cells under a header of {width}. "
                    "Put double quotes around a text that holds the separator."
                )
            cells = (cells + [""] * width)[:width]
        yield number, cells
