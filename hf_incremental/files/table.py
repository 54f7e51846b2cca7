"""The one shape in which every kind of source hands over its rows."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Literal

from hf_incremental.errors import DataError
from hf_incremental.read_options import ReadOptions

MAX_FIELD_CHARACTERS = 10_000_000
MAX_WHOLE_BYTES = 250_000_000
ROWS_AHEAD = 1_000

Modality = Literal["text", "image", "audio"]
Target = Literal["single_label", "multi_label", "regression", "tags", "text", "text_to_text"]
"""What a model learns to give. "text" is for language models, whose rows have no label."""
Item = dict[str, Any]
"""A row as the model takes it: "text" and maybe "text_pair", or "tokens", "image" or "audio"."""
Row = tuple[int, list[Any]]
"""A row's number, as its user would look it up, and its cells. A blank line has no cells."""


@dataclass(frozen=True)
class Request:
    """What the caller wants from a source."""

    options: ReadOptions
    default_split: str
    target: Target
    predicting: bool
    templated: bool = False
    """Whether the model has a chat template."""

    @property
    def labelled(self) -> bool:
        return not self.predicting and self.target != "text"

    @property
    def running_text(self) -> bool:
        """Whether plain text is one long text, and not a text a line or a table."""
        return not self.predicting and self.target == "text" and not self.options.text_column

    def choose_split(self, name: str, splits: Collection[str], kind: str = "split") -> str:
        """A lone split serves any default, but never stands in for one that the user named."""
        wanted = self.options.split or self.default_split
        for split in splits:
            if split.casefold() == wanted.casefold():
                return split
        if len(splits) == 1 and not self.options.split:
            return next(iter(splits))
        raise DataError(f"{name} has no {kind} {wanted!r}. Choose one of {quoted(splits)} with --split.")


@dataclass
class Table:
    """Named columns, and rows that can be read once."""

    name: str
    columns: list[str]
    rows: Iterator[Row]
    media: dict[str, Modality] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    declares_labels: bool = False
    """The source itself lists its classes, so their column cannot be a mistake."""
    continuous: bool = False
    """The rows are pieces of running text."""
    target: int | None = None
    """The column with the labels, where the source itself says which it is."""
    row_name: str = "row"
    """What its rows' numbers count."""
    _counts: Counter[str] = field(default_factory=Counter)
    _first: dict[str, str] = field(default_factory=dict)

    def ahead(self) -> list[Row]:
        """The next rows that have cells, which stay to be read."""
        rows = list(islice(self.rows, ROWS_AHEAD))
        self.rows = chain(rows, self.rows)
        return [row for row in rows if row[1]]

    def filled_rows(self) -> Iterator[Row]:
        """The rows without the empty ones and repeated headers, which are counted."""
        header = list(self.columns)

        def is_filled(row: Row) -> bool:
            # A header is left behind when exports are joined end to end.
            repeated = row[1] == header and len(header) > 1
            if skipped := repeated or all(map(is_empty, row[1])):
                self.count(f"skipped {'repeated headers' if repeated else 'empty rows'}", f"row {row[0]}")
            return not skipped

        return self.rows if self.continuous else filter(is_filled, self.rows)

    def count(self, what: str, where: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, where)

    def summary(self) -> list[str]:
        """The notes, and what has been counted so far."""
        counted = (f"{what} ({count:,}; the first is {self._first[what]})" for what, count in self._counts.items())
        return self.notes + [f"{self.name}: {line}." for line in counted]


def cell_text(cell: Any) -> str:
    """A cell as a CSV export would spell it, so that every format gives the same rows."""
    if isinstance(cell, str):
        # JSON can hold half of an emoji, which no encoder accepts.
        return cell if cell.isascii() else cell.encode(errors="replace").decode()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def text_in(cell: Any, name: str, number: int, role: str) -> str:
    """The text in a cell that must hold one. `role` is that of its column."""
    if isinstance(cell, list | dict | bytes):
        problem = f"is a {type(cell).__name__} value. Name a column of texts with --{role}-column."
        problem += " A key inside a column is written column.key." if isinstance(cell, dict) else ""
    elif len(text := cell_text(cell)) > MAX_FIELD_CHARACTERS:
        problem = f"is over the limit of {MAX_FIELD_CHARACTERS:,} characters. Shorten it."
    else:
        return text
    raise DataError(f"{name}, row {number}: the {role} {problem}")


def check_fits_in_memory(name: str, size: int, kind: str) -> None:
    """For what cannot be read row by row."""
    if size > MAX_WHOLE_BYTES:
        raise DataError(
            f"{name}: {kind} is loaded whole, and this one is over the limit of {MAX_WHOLE_BYTES // 10**6} MB. "
            "Export the rows as CSV, JSON Lines or Parquet."
        )


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return not isinstance(cell, list | dict) and not cell_text(cell).strip()


def quoted(names: Iterable[str], most: int = 20) -> str:
    """A list for a message, cut short where it would fill the screen."""
    shown = [repr(name[:60]) for name in islice(names, most + 1)]
    return ", ".join(shown[:most] + ["…"] * (len(shown) > most))


def cut_note(count: int) -> list[str]:
    return [f"Texts that reach the model's length limit, and are cut there: {count:,}."] if count else []
