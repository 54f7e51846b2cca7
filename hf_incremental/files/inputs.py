"""The model's inputs in a table, and the stream of them that `predict` reads."""

import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.chat_tables import chat_reader
from hf_incremental.files.lists import items_of
from hf_incremental.files.media import decode_audio, open_image
from hf_incremental.files.roles import PAIRED_TARGETS, WORDS, find_inputs
from hf_incremental.files.sources import open_table
from hf_incremental.files.table import Item, Modality, Request, Table, Target, cell_text, is_empty, text_in
from hf_incremental.read_options import ReadOptions


class InputColumns:
    """Takes the model's input from each row, and counts the rows that have none."""

    def __init__(self, table: Table, request: Request) -> None:
        self.indices = find_inputs(table, request)
        column = table.columns[self.indices[0]]
        self.modality: Modality = table.media.get(column, "text")
        if self.modality != "text" and request.target not in PAIRED_TARGETS:
            raise DataError(f"{table.name} holds {self.modality} files, but the model reads text. Give it texts.")
        words = request.target == "tags" and (request.labelled or WORDS.matches([column], None))
        self.keys = ["tokens"] if words else [self.modality, "text_pair"][: len(self.indices)]
        self._table = table
        self._target = request.target
        self._outcome = "no prediction for" if request.predicting else "skipped"

    def read(self, number: int, cells: list[Any]) -> Item | None:
        """The row's input, with media undecoded, or None if the model cannot use it."""
        if self._table.continuous:
            return {"text": cells[0]}
        item = {}
        for key, index in zip(self.keys, self.indices, strict=True):
            cell = cells[index] if cells else None
            if self._target == "tags" and (key == "tokens" or isinstance(cell, list)):
                key, cell = "tokens", self._words(number, cell) or None
            if is_empty(cell):
                kind = "empty rows" if all(map(is_empty, cells)) else f"rows with no {key.replace('_', ' ')}"
                self.skip(kind, f"row {number}")
                return None
            if self.modality != "text" and not self._decodes(number, cell):
                return None
            item[key] = self._text(number, cell, key) if key in ("text", "text_pair") else cell
        return item

    def _text(self, number: int, cell: Any, key: str) -> str:
        text = text_in(cell, self._table.name, number, key.replace("_", "-"))
        # A language model learns the spaces and line breaks too.
        return text if self._target == "text" else unicodedata.normalize("NFC", text.strip())

    def _words(self, number: int, cell: Any) -> list[str]:
        whole = cell if isinstance(cell, list) else text_in(cell, self._table.name, number, "text")
        # Prodigy writes each word as an object, with its offsets.
        words = (one.get("text") if isinstance(one, dict) and "start" in one else one for one in items_of(whole))
        return [self._text(number, word, "text") for word in words]

    def _decodes(self, number: int, cell: Any) -> bool:
        try:
            open_image(cell) if self.modality == "image" else decode_audio(cell, None)
        except DataError:
            self.skip(f"unreadable {self.modality} files", cell["path"] or f"row {number}")
            return False
        return True

    def skip(self, kind: str, where: str) -> None:
        self._table.count(f"{self._outcome} {kind}", where)


@dataclass
class Chunk:
    """Consecutive rows of the input."""

    cells: list[list[str]]
    """Every row, as text. An image or audio cell is its path."""
    inputs: list[Item]
    """The inputs of the rows that have a usable one. May be empty."""
    positions: list[int]
    """For each input, its row in `cells`."""


class InputStream:
    """Chunks of an open source, which is closed when they run out or the `with` block ends."""

    def __init__(self, source: str, request: Request, chunk_rows: int) -> None:
        with ExitStack() as stack:
            self._table = stack.enter_context(open_table(source, request))
            self._chats = chat_reader(self._table, request)
            self._input = None if self._chats else InputColumns(self._table, request)
            self._open_files = stack.pop_all()
        self._chunk_rows = chunk_rows
        self.columns = self._table.columns
        self.input_column = self._input.indices[0] if self._input else 0

    @property
    def notes(self) -> list[str]:
        """Complete once the last chunk has been read."""
        return self._table.summary()

    def __enter__(self) -> InputStream:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def __iter__(self) -> Iterator[Chunk]:
        # A blank line is a row only in a table of one column, where an empty cell looks the same.
        rows = (row for row in self._table.rows if row[1] or len(self.columns) == 1)
        with self:
            while batch := list(islice(rows, self._chunk_rows)):
                items = {position: item for position, row in enumerate(batch) if (item := self._read(*row))}
                yield Chunk([self._as_text(cells) for _, cells in batch], list(items.values()), list(items))

    def _read(self, number: int, cells: list[Any]) -> Item | None:
        if self._chats:
            return None if all(map(is_empty, cells)) else self._chats(number, cells)
        assert self._input
        return self._input.read(number, cells)

    def _as_text(self, cells: list[Any]) -> list[str]:
        return [
            cell_text(cell["path"] if cell and column in self._table.media else cell)
            for column, cell in zip(self.columns, cells or [""], strict=True)
        ]


def stream_inputs(
    source: str,
    options: ReadOptions,
    *,
    target: Target = "single_label",
    chunk_rows: int = 2048,
    templated: bool = False,
) -> InputStream:
    """Open `source` ("-" is standard input) to be read in order, with no more than a chunk in memory."""
    return InputStream(source, Request(options, "test", target, predicting=True, templated=templated), chunk_rows)
