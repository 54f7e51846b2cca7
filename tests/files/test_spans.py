"""Character spans become a tag for each word."""

import json

import pytest

from hf_incremental.errors import DataError
from tests.files.exports import delimited


@pytest.fixture
def tag(read):
    """The words as "word/tag", and the notes."""

    def run(text, spans, **keywords):
        result = read(json.dumps([{"text": text, "spans": spans}]), "a.json", target="tags", **keywords)
        return " ".join(map("/".join, zip(*result.rows[0].values(), strict=True))), result.notes[1:]

    return run


@pytest.mark.parametrize(
    ("text", "spans", "tagged"),
    [
        ("  Rome Oslo ", [[7, 12, "X"], [1, 6, "X"]], "Rome/B-X Oslo/B-X"),
        ("(Rome)", [["X", 1, 5]], "(/O Rome/B-X )/O"),
        ("a b c", [[0.0, 1.0, "X"], ["4", "5", "X"]], "a/B-X b/O c/B-X"),
        ("Zu\u0308rich", [{"start": 0, "end": 6, "text": "Zürich", "label": "X"}], "Zürich/B-X"),
        ("我去北京了", [[2, 4, "X"]], "我/O 去/O 北/B-X 京/I-X 了/O"),
        ("मैं दिल्ली में", [[4, 10, "X"]], "मैं/O दिल्ली/B-X में/O"),
        ("Zu\u0308rich or Rome", [[11, 15, "X"]], "Zürich/O or/O Rome/B-X"),
    ],
)
def test_words_are_split_the_same_inside_and_outside_entities(tag, text, spans, tagged):
    assert tag(text, spans) == (tagged, [])


@pytest.mark.parametrize("quoted", [False, True])
@pytest.mark.parametrize("start", [6, 8, 5], ids=["code points", "UTF-16", "graphemes"])
def test_an_emoji_shifts_no_entity(tag, start, quoted):
    span = {"start": start, "end": start + 4, "label": "X"} | ({"text": "Rome"} if quoted else {})
    assert tag("👍🏽 to Rome today", [span]) == ("👍🏽/O to/O Rome/B-X today/O", [])


def test_spans_that_fit_in_two_ways_are_not_guessed(read):
    rows = [{"text": "😀😀 a b c", "label": [[5, 6, "X"]]}, {"text": "a", "label": []}]
    result = read(json.dumps(rows), "a.json", target="tags")
    assert result.rows["tokens"] == [["a"]] and "emoji is one character or two (1;" in result.notes[0]


def test_windows_line_ends_shift_no_entity(read, tag):
    span = {"start": 6, "end": 12, "text": "Rome\\nx", "labels": ["X"]}
    assert tag("a\r\nb\r\nc Rome\r\nx", [span])[0] == "a/O b/O c/O Rome/B-X x/I-X"
    content = delimited([{"text": "a\r\nb\r\nRome", "label": [span | {"end": 10, "text": "Rome"}]}])
    assert read(content, target="tags").rows["label"] == [["O", "O", "B-X"]]


def test_the_longer_of_two_overlapping_spans_wins(tag):
    tagged, notes = tag("Bank of Rome", [[8, 12, "city"], [0, 12, "org"], [0, 12, "org"]])
    assert tagged == "Bank/B-org of/I-org Rome/I-org" and "overlap one at least as long (1;" in notes[0]


def test_a_span_inside_a_word_splits_it(tag):
    tagged, notes = tag("Romes", [[0, 4, "X"]])
    assert tagged == "Rome/B-X s/O" and "split words" in notes[0]


@pytest.mark.parametrize(
    ("known", "tagged"),
    [
        (["O", "B-LOC", "I-LOC"], "a/B-LOC b/I-LOC c/I-LOC d/B-new"),
        (["O", "B-LOC", "I-LOC", "E-LOC", "S-LOC"], "a/B-LOC b/I-LOC c/E-LOC d/S-new"),
        (["O", "B-LOC", "I-LOC", "L-LOC", "U-LOC"], "a/B-LOC b/I-LOC c/L-LOC d/U-new"),
        (["O", "I-LOC"], "a/I-LOC b/I-LOC c/I-LOC d/I-new"),
        (["O", "LOC"], "a/LOC b/LOC c/LOC d/new"),
    ],
)
def test_tags_follow_the_models_scheme(tag, known, tagged):
    assert tag("a b c d", [[0, 5, "loc"], [6, 7, "new"]], known_labels=known)[0] == tagged


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 9, "X"]], "row 1: the span 0 to 9 of a text of 4 characters"),
        ([[3, 1, "X"]], "the span 3 to 1"),
        ([{"start": 0, "end": 2, "text": "me", "label": "X"}], "covers 'Ro', not 'me'"),
        ([{"start": "/p[1]", "end": "/p[1]", "labels": ["X"]}], "not a list of character spans"),
    ],
)
def test_bad_spans_are_explained(tag, spans, message):
    with pytest.raises(DataError, match=message):
        tag("Rome", spans)
