"""Regression targets, written with decimal points or decimal commas."""

import math
import re
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.table import cell_text

MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Numbers:
    """Reads a comma as a decimal mark, and checks at the end that the column bears this out."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: dict[str, str] = {}

    def read(self, number: int, cell: Any) -> float:
        text = cell_text(cell).strip().replace("−", "-")
        where = f"row {number}: {text[:60]!r}"
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise DataError(
                f"{self._name}, {where} is not a finite number. "
                "Write regression targets like 1234.5 or 1234,5, without units or thousands separators."
            )
        if "," in text:
            self._first.setdefault("unclear" if MAYBE_THOUSANDS.fullmatch(text) else "comma", where)
        elif "." in text and isinstance(cell, str):
            self._first.setdefault("point", where)
        return value

    def check_decimal_marks(self) -> None:
        comma, point, unclear = map(self._first.get, ("comma", "point", "unclear"))
        if comma and point:
            raise DataError(
                f"{self._name}, {comma} has a decimal comma, but {point} has a point. "
                "Use one decimal mark and no thousands separators."
            )
        if unclear and not comma:
            raise DataError(
                f"{self._name}, {unclear} could have a decimal comma or a thousands separator. "
                "Write it with a decimal point, or with no separator."
            )
