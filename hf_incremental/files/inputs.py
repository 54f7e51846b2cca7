"""The model's inputs in a table, and the stream of them that `predict` reads."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.columns import find_input
from hf_incremental.files.media import decode_audio, open_image
from hf_incremental.files.sources import open_table
from hf_incremental.files.table import Modality, Request, Table, cell_text, is_empty
from hf_incremental.files.text_files import MAX_FIELD_CHARACTERS
from hf_incremental.read_options import ReadOptions


class InputColumn:
    """Takes the model's input from each row, and counts the rows that have none."""

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.index = find_input(table, options)
        self.modality: Modality = table.media.get(table.columns[self.index], "text")
        self._name = table.name
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def read(self, number: int, cells: list[Any]) -> Any:
        """The row's text or undecoded media cell, or None if the model cannot use it."""
        cell: Any = cells[self.index] if cells else None
        if is_empty(cell):
            kind = "empty rows" if all(map(is_empty, cells)) else f"rows with no {self.modality}"
            self.skip(kind, f"row {number}")
            return None
        if self.modality == "text":
            return self._text(number, cell)
        try:
            open_image(cell) if self.modality == "image" else decode_audio(cell, None)
        except DataError:
            self.skip(f"unreadable {self.modality} files", cell["path"] or f"row {number}")
            return None
        return cell

    def _text(self, number: int, cell: Any) -> str:
        if isinstance(cell, list | dict | bytes):
            problem = f"the text is a {type(cell).__name__} value. Name a column of texts with --text-column."
        elif len(text := cell_text(cell).strip()) > MAX_FIELD_CHARACTERS:
            problem = f"the text is over the limit of {MAX_FIELD_CHARACTERS:,} characters. Shorten it."
        else:
            return unicodedata.normalize("NFC", text)
        raise DataError(f"{self._name}, row {number}: {problem}")

    def skip(self, kind: str, where: str) -> None:
        self._counts[kind] += 1
        self._first.setdefault(kind, where)

    def notes(self, outcome: str) -> list[str]:
        return [
            f"{self._name}: {outcome} {kind} ({count:,}; the first is {self._first[kind]})."
            for kind, count in self._counts.items()
        ]


@dataclass
class Chunk:
    """Consecutive rows of the input."""

    cells: list[list[str]]
    """Every row, as text. An image or audio cell is its path."""
    inputs: list[Any]
    """The texts, or undecoded image or audio cells, of the rows that have a usable one. May be empty."""
    positions: list[int]
    """For each input, its row in `cells`."""


class InputStream:
    """Chunks of an open source, which is closed when they run out or the `with` block ends."""

    def __init__(self, source: str, options: ReadOptions, chunk_rows: int, default_split: str) -> None:
        with ExitStack() as stack:
            self._table = stack.enter_context(open_table(source, Request(options, default_split, labelled=False)))
            self._input = InputColumn(self._table, options)
            self._open_files = stack.pop_all()
        self._chunk_rows = chunk_rows
        self.columns = self._table.columns
        self.modality = self._input.modality

    @property
    def notes(self) -> list[str]:
        """Complete once the last chunk has been read."""
        return self._table.notes + self._input.notes("no prediction for")

    def __enter__(self) -> "InputStream":
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def __iter__(self) -> Iterator[Chunk]:
        # A blank line is a row only in a table of one column, where an empty cell looks the same.
        rows = (row for row in self._table.rows if row[1] or len(self.columns) == 1)
        with self:
            while batch := list(islice(rows, self._chunk_rows)):
                inputs = [self._input.read(number, cells) for number, cells in batch]
                positions = [position for position, value in enumerate(inputs) if value is not None]
                yield Chunk([self._as_text(cells) for _, cells in batch], [inputs[i] for i in positions], positions)

    def _as_text(self, cells: list[Any]) -> list[str]:
        return [
            cell_text(cell["path"] if cell and column in self._table.media else cell)
            for column, cell in zip(self.columns, cells or [""], strict=True)
        ]


def stream_inputs(
    source: str, options: ReadOptions, chunk_rows: int = 2048, default_split: str = "test"
) -> InputStream:
    """Open `source` ("-" is standard input) to be read in order, with no more than a chunk in memory."""
    return InputStream(source, options, chunk_rows, default_split)
