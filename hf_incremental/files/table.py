"""The one shape in which every kind of source hands over its rows."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from hf_incremental.errors import DataError
from hf_incremental.read_options import ReadOptions

Modality = Literal["text", "image", "audio"]
Row = tuple[int, list[Any]]
"""A row's number, as its user would look it up, and its cells. A blank line has no cells."""


@dataclass(frozen=True)
class Request:
    """What the caller wants from a source."""

    options: ReadOptions
    default_split: str
    labelled: bool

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


def is_empty(cell: Any) -> bool:
    return not isinstance(cell, list | dict) and not cell_text(cell).strip()


def quoted(names: Iterable[str], most: int = 20) -> str:
    """A list for a message, cut short where it would fill the screen."""
    shown = [repr(name[:60]) for name in islice(names, most + 1)]
    return ", ".join(shown[:most] + ["…"] * (len(shown) > most))
