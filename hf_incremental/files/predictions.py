"""Write predictions as CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from hf_incremental.files.inputs import Chunk

ADDED_COLUMNS = ("prediction", "score")
# A signed number is not a formula, and stays a number.
FORMULA = re.compile(r"(?![+-]\d*[.,]?\d+(?:[eE][+-]?\d+)?\Z)(?:[\t\r]|\s*[=+\-@＝＋－＠])")

Value = str | float | Iterable[str] | Iterable[float] | None


class PredictionWriter:
    """Writes the header at once, then each chunk's rows with their prediction, their score and any `more` columns."""

    def __init__(self, stream: TextIO, columns: Sequence[str], more: Sequence[str] = ()) -> None:
        self._stream, self._added = stream, [*ADDED_COLUMNS, *more]
        self._writer = csv.writer(stream, lineterminator="\n")
        self._quoting_writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
        self._write_row([*(_free_name(column, columns, self._added) for column in columns), *self._added])

    def write(self, chunk: Chunk, *columns: Sequence[Value]) -> None:
        """Each added column has a value for each of `chunk.inputs`. Other rows, and None, get empty cells."""
        results = dict(zip(chunk.positions, zip(*columns, strict=True), strict=True))
        for position, cells in enumerate(chunk.cells):
            added = [_format(value) for value in results.get(position, ())]
            self._write_row([*cells, *added, *[""] * (len(self._added) - len(added))])
        self._stream.flush()

    def _write_row(self, cells: list[str]) -> None:
        # Before Python 3.13, csv may leave a carriage return unquoted, which starts a new row.
        writer = self._quoting_writer if any("\r" in cell for cell in cells) else self._writer
        writer.writerow("'" + cell if FORMULA.match(cell) else cell for cell in cells)


def _free_name(column: str, columns: Sequence[str], added: Sequence[str]) -> str:
    """The added columns always keep their names, so an earlier prediction becomes input_prediction."""
    if column in added:
        while column in columns:
            column = f"input_{column}"
    return column


def _format(value: Value) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Iterable):
        return "|".join(map(_format, value))
    return f"{value:.7g}"
