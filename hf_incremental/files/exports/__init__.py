"""What labelling tools export, as tables with one settled answer a row."""

from typing import Any

from hf_incremental.files.exports import argilla, doccano, label_studio, prodigy, rasa
from hf_incremental.files.roles import column_key
from hf_incremental.files.table import Request, Table

_TOOLS = (prodigy, label_studio, argilla, rasa, doccano)


def flat_record(record: dict[str, Any]) -> dict[str, Any]:
    """A JSON record that nests its annotations, with its fields as keys of its own."""
    for tool in (label_studio, argilla):
        if tool.is_nested(record):
            return tool.flattened(record)
    return record


def is_export(table: Table, request: Request) -> bool:
    return any(tool.wrote(table, request) for tool in _TOOLS)


def settle_answers(table: Table, request: Request) -> None:
    """If a tool wrote the table, leave out the rows that are no examples, and put each answer in one cell."""
    written = table.columns
    # A spreadsheet's user may have retyped the header.
    own = {column_key(name): name for name in (*prodigy.COLUMNS, *label_studio.COLUMNS) if name not in written}
    table.columns = [own.get(column_key(name), name) for name in written]
    for tool in _TOOLS:
        if tool.wrote(table, request):
            tool.settle(table, request)
            return
    table.columns = written
