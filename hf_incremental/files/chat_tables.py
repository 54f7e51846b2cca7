"""A table whose rows are conversations."""

from collections.abc import Callable
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.conversations import PLACE, TURNS, conversation_column, conversation_of
from hf_incremental.files.roles import REPLY, SOURCE
from hf_incremental.files.table import MAX_FIELD_CHARACTERS, Item, Request, Table, is_empty

ChatReader = Callable[[int, list[Any]], Item]


def chat_reader(table: Table, request: Request) -> ChatReader | None:
    """Turns a row into its conversation, if the model is a language model and the table holds conversations."""
    if request.target not in ("text", "text_to_text") or table.continuous:
        return None
    keys = [column.strip().lower() for column in table.columns]
    if not (named := _columns(table, request, keys)):
        return None
    column, replies = next(iter(named.values())), not request.predicting
    keys = [named.get(at, "" if key in named.values() else key) for at, key in enumerate(keys)]

    def read(number: int, cells: list[Any]) -> Item:
        place = f"{table.name}, {table.row_name} {number}"
        try:
            row = conversation_of(dict(zip(keys, cells, strict=False)), column, replies).as_row()
        except DataError as error:
            raise DataError(f"{place}: the conversation cannot be used: {error}") from None
        if len(row["messages"]) > MAX_FIELD_CHARACTERS:
            raise DataError(f"{place}: the conversation is over the limit of {MAX_FIELD_CHARACTERS:,} characters.")
        return row | {PLACE: place}

    return read


def _columns(table: Table, request: Request, keys: list[str]) -> dict[int, str]:
    """The positions of the columns that hold the conversations, and the names that they have in a known format."""
    options, needs_reply = request.options, not request.predicting
    if options.text_column:
        at = SOURCE.find(table, options.text_column)
        first = next((cells[at] for _, cells in table.ahead() if not is_empty(cells[at])), None)
        if keys[at] in TURNS or (keys[at] != "prompt" and isinstance(first, list)):
            return {at: "messages"}
        if options.label_column and request.target == "text":
            return {at: "prompt", REPLY.find(table, options.label_column): "completion"}
        return {at: "prompt"} if request.predicting and request.templated and keys[at] != "text" else {}
    if "text" in keys and not request.templated:
        return {}
    column = None if options.label_column else conversation_column(keys, needs_reply or not request.templated)
    if column == "prompt" and request.target == "text_to_text":
        # Plain texts are an encoder-decoder's ordinary sources and targets.
        column = (
            column if any(isinstance(cells[keys.index(column)], list) for _, cells in table.ahead() if cells) else None
        )
    if column:
        table.notes += [f"{table.name}: took the conversations in {column!r}, not 'text'."] * ("text" in keys)
        return {keys.index(column): column}
    if request.target == "text" and "text" not in keys and len(found := SOURCE.matches(table.columns, None)) == 1:
        if request.predicting:
            return {found[0]: "prompt"} if request.templated else {}
        if options.label_column or REPLY.matches(table.columns, None):
            return {found[0]: "prompt", REPLY.find(table, options.label_column): "completion"}
    return {}
