"""One conversation, from a row in OpenAI's, ShareGPT's, Alpaca's or the prompt/completion format."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.table import cell_text, is_empty

Message = dict[str, Any]
TURNS = ("messages", "conversations", "conversation")
# For each column of requests, those that may hold the replies.
PAIRS = {"instruction": ("output", "response"), "prompt": ("completion", "response")}
OPTIONS = "chat_template_kwargs"
PLACE = "place_in_file"
"""The column that says where in the user's file a row is from."""
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"developer": "system", "function": "tool", "observation": "tool", "ipython": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_KEPT = ("name", "tool_call_id", "reasoning_content", "thinking")


@dataclass
class Conversation:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    """For the chat template: `tools`, and its own switches."""

    @property
    def replies(self) -> list[int]:
        """The turns to learn. OpenAI's format gives the others a weight of 0."""
        return [at for at, one in enumerate(self.messages) if one["role"] == "assistant" and one.get("weight") != 0]

    def as_row(self) -> dict[str, str]:
        """In JSON, since a table would give every tool's arguments all the keys of the others'."""
        return {"messages": json.dumps(self.messages), OPTIONS: json.dumps(self.options)}


def conversation_column(columns: Collection[str], needs_reply: bool = True) -> str | None:
    """The one by which rows with these columns are conversations."""
    paired = (name for name, replies in PAIRS.items() if not needs_reply or any(one in columns for one in replies))
    return next((name for name in (*TURNS, *paired) if name in columns), None)


def conversation_of(row: Mapping[str, Any], column: str, needs_reply: bool = True) -> Conversation:
    """A `DataError` says what is wrong with the row, and the caller where it is."""
    given = _paired(row, column) if column in PAIRS else _listed(row.get(column), column)
    messages = [_message(turn, number) for number, turn in enumerate(given, 1)]
    system = "" if messages[0]["role"] == "system" else cell_text(row.get("system") or row.get("system_prompt"))
    if system.strip():
        messages.insert(0, {"role": "system", "content": system})
    options = _parsed(row.get(OPTIONS), OPTIONS, dict)
    if tools := _parsed(row.get("tools") or row.get("functions"), "tools", list):
        options["tools"] = [_tool(_without_nulls(one)) for one in tools]
    conversation = Conversation(messages, _without_nulls(options))
    if all(message["role"] != "user" for message in messages):
        raise DataError("it has no turn of the user's.")
    for greeting in takewhile(lambda message: message["role"] == "assistant", messages):
        # It follows nothing that it could be learned from.
        greeting["weight"] = 0
    if needs_reply and not conversation.replies:
        raise DataError("it has no reply of the assistant's to learn.")
    return conversation


def request_of(item: object) -> Conversation:
    """From a text, a list of turns, or a row that needs no reply."""
    row = item if isinstance(item, Mapping) else {"messages" if isinstance(item, list) else "prompt": item}
    if column := conversation_column(row, needs_reply=False):
        return conversation_of(row, column, needs_reply=False)
    if "text" not in row and len(row) != 1:
        raise DataError(f"it has no column 'messages', 'prompt' or 'text', only {list(row)}.")
    return conversation_of({"prompt": row.get("text", next(iter(row.values())))}, "prompt", needs_reply=False)


def _paired(row: Mapping[str, Any], column: str) -> list[Any]:
    request, reply = (
        _as_turns(row.get(column)),
        _as_turns(next((row[name] for name in PAIRS[column] if name in row), None)),
    )
    if is_empty(request):
        raise DataError(f"its {column!r} is empty.")
    turns = []
    for pair in _parsed(row.get("history"), "history", list):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise DataError("its 'history' must be a list of pairs, each a request and its reply.")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    if isinstance(request, list):
        # Of a prompt, not even the assistant's turns are learned.
        turns += [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in request]
    else:
        parts = [request, row.get("input") or row.get("context")]
        turns.append({"role": "user", "content": "\n\n".join(cell_text(part) for part in parts if not is_empty(part))})
    if isinstance(reply, list) and reply and all(isinstance(turn, dict) and "role" in turn for turn in reply):
        return turns + reply
    return turns + ([] if is_empty(reply) else [{"role": "assistant", "content": cell_text(reply)}])


def _as_turns(cell: Any) -> Any:
    """A CSV file holds a list of turns as text, and any other text is a turn's content."""
    with suppress(ValueError, RecursionError):
        if (
            isinstance(cell, str)
            and cell.startswith("[")
            and (turns := json.loads(cell))
            and all(isinstance(turn, dict) and "role" in turn for turn in turns)
        ):
            return turns
    return cell


def _listed(cell: Any, column: str) -> list[Any]:
    if not (turns := _parsed(cell, column, list)):
        raise DataError(f"its {column!r} are missing.")
    return list(turns)


def _parsed(cell: Any, name: str, expected: type) -> Any:
    """CSV files, and many others, hold lists as JSON text."""
    try:
        value = expected() if is_empty(cell) else json.loads(cell) if isinstance(cell, str) else cell
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, expected):
        raise DataError(
            f"its {name!r} must be a JSON {'list' if expected is list else 'object'}, not {cell_text(cell)[:40]!r}."
        )
    return expected(value)


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise DataError(f'turn {number} is not an object such as {{"role": "user", "content": "…"}}.')
    turn = {key: value for key, value in turn.items() if value is not None}
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    calls = _parsed(turn.get("tool_calls"), "tool_calls", list) or [
        turn[key] for key in ("function_call",) if key in turn
    ]
    if role == "function_call":
        role, content, calls = "assistant", "", [_parsed(content, "function_call", dict)]
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise DataError(f"turn {number} has the role {role!r}. Expected system, user, assistant or tool.")
    message: Message = {"role": _ROLES[role.lower()], "content": _text(content, number)}
    if not (message["content"].strip() or calls) and (content is None or message["role"] == "assistant"):
        raise DataError(f"turn {number} has no content.")
    message |= {key: turn[key] for key in (*_KEPT, "weight") if key in turn}
    return message | ({"tool_calls": [_call(call, number) for call in calls]} if calls else {})


def _text(content: Any, number: int) -> str:
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return cell_text(content)
    if other := next((part["type"] for part in content if part["type"] != "text"), None):
        raise DataError(f"turn {number} has content of the type {other!r}, and only text can be learned.")
    return "".join(cell_text(part.get("text")) for part in content)


def _call(call: Any, number: int) -> Message:
    """OpenAI writes the arguments as JSON text, and templates expect an object."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise DataError(f"turn {number} has a tool call without a function's name.")
    given = function.get("arguments")
    arguments = _parsed(given if isinstance(given, str) else _without_nulls(given), "arguments", dict)
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Any) -> Any:
    return (
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool and "type" not in tool
        else tool
    )


def _without_nulls(value: Any) -> Any:
    """Arrow fills in the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value
