"""Running text, sources with their target texts, and pairs of texts."""

import json
import random
from pathlib import Path

import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, read_examples, running_text, stream_inputs


@pytest.mark.parametrize("seed", range(5))
def test_running_text_is_given_back_whole_in_bounded_rows(read, monkeypatch, seed):
    monkeypatch.setattr(running_text, "ROW_CHARACTERS", 20)
    text = "".join(random.Random(seed).choices(["text", "n\u0303", " ", '",', "\n", "\n" * 30, "x" * 50], k=200))
    result = read(text.replace("\n", "\r\n").encode("utf-8-sig"), "a.md", target="text")
    assert (result.continuous, result.rows.column_names) == (True, ["text"])
    assert "".join(result.rows["text"]) == text
    assert max(map(len, result.rows["text"])) <= 20


def test_running_text_is_cut_at_line_ends_or_before_a_space(read, monkeypatch):
    monkeypatch.setattr(running_text, "ROW_CHARACTERS", 10)
    rows = read("a b\nc d\ne f\nlong long long\n", "a.txt", target="text").rows
    assert rows["text"] == ["a b\nc d\n", "e f\n", "long long", " long\n"]


def test_a_folder_is_one_text():
    Path("book/part").mkdir(parents=True)
    files = {"1.txt": "one", "2.txt": "", "3.md": "mañana\n", "part/4.TXT": "four", ".draft.txt": "no", "a.pdf": "no"}
    for name, text in files.items():
        Path("book", name).write_text(text, "cp1252")
    result = read_examples("book", ReadOptions(), target="text")
    assert ("".join(result.rows["text"]), result.continuous) == ("one\nmañana\nfour", True)
    assert ["a.pdf" in result.notes[0], "3.md: not Unicode" in result.notes[1]] == [True, True]


def test_a_table_gives_a_text_a_row(read):
    result = read('{"text": "  a\\n", "label": null}\n{"text": ""}\n{"text": "NA"}', "a.jsonl", target="text")
    assert (result.rows.to_dict(), result.continuous) == ({"text": ["  a\n", "NA"]}, False)


def test_a_language_model_is_not_given_prompts_without_their_answers(read):
    messages = json.loads(read("prompt,completion\na,b\n", target="text").rows["messages"][0])
    assert messages == [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert read("prompt,completion\na,b\n", target="text", text_column="completion").rows["text"] == ["b"]


def test_blank_text_is_refused(read):
    with pytest.raises(DataError, match="no rows with text"):
        read(" \n\n", "a.txt", target="text")


@pytest.mark.parametrize(
    "names", ["source target", "Input Output", "article summary", "question answer", "prompt completion", "text label"]
)
def test_target_texts_are_kept_as_they_are(read, names):
    source, target = names.split()
    answers = [" Yes\n", "yes", "1.0", "#N/A"]
    content = json.dumps([{target: answer, "id": 1, source: "a"} for answer in answers])
    assert read(content, "a.json", target="text_to_text").rows.to_dict() == {"text": ["a"] * 4, "label": answers}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("en,de,id", "columns are 'en', 'de', 'id'.*--text-column"),
        ("source,de,id", "--label-column"),
        ("question,input,output", "several possible text columns: 'question', 'input'"),
    ],
)
def test_unclear_sources_and_targets(read, header, message):
    with pytest.raises(DataError, match=message):
        read(f"{header}\na,b,c\n", target="text_to_text")


@pytest.mark.parametrize("target", ["text", "text_to_text"])
@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "prompt\n")])
def test_prompts_are_read_one_by_one(write, target, name, header):
    (chunk,) = stream_inputs(write(header + "a\nb\n", name), ReadOptions(), target=target)
    assert chunk.inputs == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("text_pair;text", {}),
        ("Sentence 2;Sentence 1", {}),
        ("question2;question1", {}),
        ("hypothesis;premise", {}),
        ("reply;text", {"text_pair_column": "reply"}),
        ("b;a", {"text_column": "a", "text_pair_column": "b"}),
    ],
)
def test_pairs(read, header, flags):
    result = read(f"Title\n{header};label\ntwo;one;x\n;alone;x\n", **flags)
    assert result.rows.to_list() == [{"text": "one", "text_pair": "two", "label": "x"}]
    assert "rows with no text pair (1; the first is row 4)" in result.notes[-1]
    (chunk,) = stream_inputs("rows.csv", ReadOptions(**flags))
    assert chunk.inputs == [{"text": "one", "text_pair": "two"}]


def test_naming_one_text_of_a_pair_reads_it_alone(read):
    result = read("premise,hypothesis,score\na,b,1.5\n", target="regression", text_column="premise")
    assert result.rows.to_list() == [{"text": "a", "label": 1.5}]
    assert "--text-pair-column adds 'hypothesis'" in result.notes[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"text_pair_column": "text"}, "two columns of texts"),
        ({"text_pair_column": "label"}, "both the input and the label"),
        ({"text_pair_column": "other"}, "no column 'other'.*--text-pair-column"),
        ({"text_pair_column": "label", "target": "text"}, "Leave out --text-pair-column"),
    ],
)
def test_wrong_pairs(read, keywords, message):
    with pytest.raises(DataError, match=message):
        read("text,label\na,b\n", **keywords)
