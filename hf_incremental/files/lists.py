"""Cells that hold a sentence's words or tags."""

import ast
import json
import re
from typing import Any

from hf_incremental.files.table import cell_text

ITEM = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|-?\d++""")
PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{ITEM.pattern})[\s,]*+)*+\]")


def items_of(cell: Any) -> list[Any]:
    """A list, a list as JSON, Python or NumPy prints it, or a text whose items stand between spaces."""
    if isinstance(cell, list):
        return cell
    text = cell_text(cell).strip()
    if not PRINTED_LIST.fullmatch(text):
        return text.split()
    try:
        return json.loads(text)
    except ValueError:
        try:
            # Item by item: NumPy prints no commas, and Python would join its strings into one.
            return [ast.literal_eval(item) for item in ITEM.findall(text)]
        except (SyntaxError, ValueError):
            return text.split()
