"""Files of conversations, as tools and people save them."""

import json

import pandas as pd
import pytest

from hf_incremental import DataError
from hf_incremental.files import ReadOptions, read_examples

USER, REPLY = {"role": "user", "content": "Add\n\n1, 2"}, {"role": "assistant", "content": "3"}
SYSTEM = {"role": "system", "content": "Be brief."}
FORMS = {
    "openai": {"messages": [SYSTEM, USER, REPLY], "id": 7},
    "parts": {
        "messages": [
            SYSTEM | {"role": "developer"},
            USER | {"content": [{"type": "text", "text": USER["content"]}]},
            REPLY,
        ]
    },
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "3"}],
    },
    "alpaca": {"system": "Be brief.", "instruction": "Add", "input": "1, 2", "output": "3", "text": "### Add 1, 2"},
    "completion": {"system": "Be brief.", "Prompt": USER["content"], "Completion": 3},
    "turns": {"prompt": [SYSTEM, USER], "completion": [REPLY]},
    "question": {"system": "Be brief.", "question": USER["content"], "answer": "3"},
}


def read(path, **options):
    rows = read_examples(str(path), ReadOptions(**options), target="text", templated=True).rows
    return [(json.loads(row["messages"]), json.loads(row["chat_template_kwargs"])) for row in rows]


def saved(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".csv":
        pd.DataFrame(rows).map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(
            path, index=False
        )
    else:
        pd.DataFrame(rows).to_parquet(path)
    return path


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_conversation(tmp_path, form, suffix, count):
    form = "openai" if (form, suffix) == ("parts", "parquet") else form
    found = read(saved(tmp_path / f"chats.{suffix}", [FORMS[form]] * count))
    turns = [[{key: turn[key] for key in USER} for turn in messages] for messages, _ in found]
    assert turns == [[SYSTEM, USER, REPLY]] * count


def test_columns_can_be_named(tmp_path):
    path = saved(tmp_path / "chats.jsonl", [{"talk": [USER, REPLY], "a": USER["content"], "b": "3"}] * 2)
    assert read(path, text_column="talk") == read(path, text_column="a", label_column="b") == [([USER, REPLY], {})] * 2


def test_a_context_column_joins_the_question(tmp_path):
    path = saved(tmp_path / "chats.csv", [{"context": "1, 2", "question": "Add", "answer": "3"}] * 2)
    assert read(path) == [([USER, REPLY], {})] * 2


def test_a_model_without_a_template_keeps_reading_the_text_column(tmp_path):
    path = saved(tmp_path / "alpaca.jsonl", [FORMS["alpaca"]] * 2)
    assert read_examples(str(path), ReadOptions(), target="text").rows["text"][:] == ["### Add 1, 2"] * 2


def test_tool_calls_are_read_from_openai_and_sharegpt(tmp_path):
    function, tool = {"name": "add", "arguments": {"a": 1}}, {"name": "add", "description": "Adds."}
    call = {"type": "function", "function": function | {"arguments": '{"a": 1}'}}
    openai = [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3"},
        REPLY,
    ]
    sharegpt = [
        USER,
        {"from": "function_call", "value": json.dumps(function)},
        {"from": "observation", "value": "3"},
        REPLY,
    ]
    rows = [
        {"messages": openai, "tools": [{"type": "function", "function": tool}]},
        {"messages": sharegpt, "tools": json.dumps([tool])},
    ]
    first, second = read(saved(tmp_path / "tools.jsonl", rows))
    assert first == second and first[0][1]["tool_calls"] == [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([USER], "no reply"),
        ([SYSTEM, REPLY], "no turn of the user"),
        ([USER, REPLY | {"role": "narrator"}], "turn 2 has the role 'narrator'"),
        ([USER, REPLY | {"content": " "}], "turn 2 has no content"),
        ([USER, "3"], "turn 2 is not an object"),
        ([USER | {"content": [{"type": "image_url"}]}, REPLY], "'image_url'"),
        (
            [USER, REPLY | {"tool_calls": [{"function": {"name": "add", "arguments": "{a"}}]}],
            "'arguments' must be a JSON object",
        ),
        ("Hello", "must be a JSON list"),
        (None, "missing"),
    ],
)
def test_a_malformed_conversation_gets_its_line(tmp_path, messages, problem):
    good = json.dumps(FORMS["openai"])
    (path := tmp_path / "chats.jsonl").write_text(f"{good}\n\n{json.dumps({'messages': messages, 'id': 8})}\n{good}\n")
    with pytest.raises(DataError, match=rf"chats.jsonl, line 3: .*{problem}"):
        read(path)
