"""Cells that hold several values, also where a table has turned them into text."""

import ast
import json
import re
import warnings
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
        except SyntaxError, ValueError:
            return text.split()


def parsed(cell: Any) -> Any:
    """The list or object that JSON, Python or NumPy printed into a cell. Any other cell stays as it is."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{", "(")):
        return cell
    if PRINTED_LIST.fullmatch(text):
        return items_of(text)
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(text)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        if isinstance(value, list | tuple | set | dict):
            return value if isinstance(value, dict) else sorted(value, key=str) if isinstance(value, set) else [*value]
    return cell


def unwrapped(value: Any) -> Any:
    """The labels, number or text inside Label Studio's objects, such as {"choices": ["a", "b"]}."""
    found: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        match item:
            case {"start": _} | {"x": _}:
                return value
            case {"choices": list(names)} | {"text": list(names)}:
                found += names
            case {"taxonomy": list(paths)}:
                found += [" / ".join(map(str, path)) if isinstance(path, list) else path for path in paths]
            case {"rating": number} | {"number": number}:
                found.append(number)
            case _:
                return value
    return found
