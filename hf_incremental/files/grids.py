"""Find the header in a grid of cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.roles import roles_named
from hf_incremental.files.table import Request, Row, Table, cell_text, is_empty

HEADER_SEARCH_ROWS = 30


@dataclass(frozen=True)
class Header:
    row: int
    """Counted from 0."""
    names: list[str]
    roles: int
    """How many of the text and label columns it names."""


def find_header(top: Sequence[list[Any]], request: Request) -> Header:
    """The first row that names the text and label columns, or failing that the one that looks most like a header."""
    rows = [[cell_text(cell).strip() for cell in cells] for cells in top] or [[]]
    headers = [Header(row, names, roles_named(names, request)) for row, names in enumerate(rows)]
    # A title is seldom as wide as its table. Below that width, one name is too little: it may be the label "question".
    widest = max(headers, key=lambda header: sum(map(bool, header.names)))
    named = [header for header in headers if header.roles > (header.row > widest.row)]
    return max(named, key=lambda header: header.roles, default=widest)


def table_from_grid(name: str, grid: Iterator[Row], request: Request) -> Table:
    """Split the rows of a CSV file or a sheet into a title, the header and the data."""
    top = list(islice(grid, HEADER_SEARCH_ROWS))
    header = find_header([cells for _, cells in top], request)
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
