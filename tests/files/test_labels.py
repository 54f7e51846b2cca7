import json

import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import labels


@pytest.fixture
def labelled(read):
    def labelled(cells, **keywords):
        return read(json.dumps([{"text": "hi", "label": cell} for cell in cells]), "rows.json", **keywords)

    return labelled


def test_a_number_is_one_label_however_it_is_typed(labelled):
    assert labelled([1, "1", 1.0, "1.0", "01", "1.10"]).rows["label"] == ["1", "1", "1", "1", "01", "1.10"]


def test_variants_take_the_models_spelling(labelled):
    result = labelled(["top  UP", "cafe\u0301", "Top up\u200b", "new"], known_labels=["Top up", "café"])
    assert result.rows["label"] == ["Top up", "café", "Top up", "new"]
    assert "top  UP → Top up" in result.notes[0]


def test_new_variants_take_the_most_frequent_spelling(labelled):
    assert labelled(["REFUND", "refund", "refund"]).rows["label"] == ["refund"] * 3


def test_labels_that_differ_by_punctuation_are_pointed_out(labelled):
    result = labelled(["top up", "refund.", "refund", "-1", "1", "C++", "C"], known_labels=["top_up"])
    assert result.rows["label"] == ["top up", "refund.", "refund", "-1", "1", "C++", "C"]
    assert result.notes[0].endswith("punctuation: 'top_up / top up', 'refund / refund.'.")


def test_labels_that_differ_by_case_can_be_kept_apart(labelled):
    assert labelled(["A", "a"], exact_labels=True).rows["label"] == ["A", "a"]
    assert labelled(["A", "a"], known_labels=["a", "A"]).rows["label"] == ["A", "a"]
    with pytest.raises(DataError, match="row 1: the label 'Us' could be any of"):
        labelled(["Us"], known_labels=["us", "US"])


def test_integers_are_names_unless_they_could_be_ids(labelled):
    assert labelled([1, 0, 2], known_labels=["1", "0"]).rows["label"] == ["1", "0", "2"]
    assert labelled([404, 500], known_labels=["no", "yes"]).rows["label"] == ["404", "500"]
    with pytest.raises(DataError, match=r"row 1: .*id for 'yes'.*--label-ids"):
        labelled([1, 0], known_labels=["no", "yes"])


def test_label_ids(labelled):
    assert labelled([1, "0"], known_labels=["no", "yes"], label_ids=True).rows["label"] == ["yes", "no"]
    with pytest.raises(DataError, match="row 2: '2' is not one of the model's ids, 0 to 1"):
        labelled([1, 2], known_labels=["no", "yes"], label_ids=True)
    with pytest.raises(DataError, match="no labels yet"):
        labelled([1], label_ids=True)


def test_a_nearly_unique_column_needs_confirming(labelled):
    tickets = [f"ticket-{number}" for number in range(30)]
    with pytest.raises(DataError, match="30 different labels in 31 rows"):
        labelled([*tickets, tickets[0]])
    for reason in ({"label_column": "label"}, {"training": False}, {"known_labels": tickets}):
        assert labelled(tickets, **reason).rows["label"] == tickets


def test_unknown_test_labels_are_kept_and_counted(labelled):
    result = labelled(["a", "b", "b"], known_labels=["a"], training=False)
    assert result.rows["label"] == ["a", "b", "b"]
    assert result.notes == ["rows.json: labels that the model does not know (uses: 2): 'b'."]


@pytest.mark.parametrize(
    ("cells", "known", "message"),
    [
        (["a", "b", "c", "d"], [], "row 4: over the limit of 3 labels"),
        (["a", "b"], ["c", "d"], "over the limit of 3"),
        (["a" * 1001], [], "over 1,000 characters"),
        (["#N/A"], [], "spreadsheet error"),
        ([["a", "b"]], [], "2 labels, where this task takes one"),
        ([{"name": "a"}], [], "nested value"),
    ],
)
def test_refused_labels(labelled, monkeypatch, cells, known, message):
    monkeypatch.setattr(labels, "MAX_LABELS", 3)
    with pytest.raises(DataError, match=message):
        labelled(cells, known_labels=known)


@pytest.mark.parametrize("cell", [["a", "b"], "a|b", "a, b", "a;B;b", '["a", "b"]', "['a' 'b']", "[a, b]"])
def test_multi_label_forms(labelled, cell):
    result = labelled([cell, "[]", [], "x, y"], target="multi_label", known_labels=["b", "x, y"])
    assert result.rows["label"] == [["a", "b"], [], [], ["x, y"]]


@pytest.mark.parametrize(("cell", "message"), [("", r"Write \[\]"), ([0, 1, 0], "vector of 0 and 1")])
def test_unclear_multi_label_cells(labelled, cell, message):
    with pytest.raises(DataError, match=message):
        labelled([cell], target="multi_label")


def test_regression_reads_either_decimal_mark(labelled):
    assert labelled(["1,5", "1,250", "−2", 0.25], target="regression").rows["label"] == [1.5, 1.25, -2, 0.25]
    assert labelled(["1.5", "1e3"], target="regression").rows["label"] == [1.5, 1000]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["900", "1,250"], "row 2: '1,250' could have a decimal comma or a thousands separator"),
        (["1,5", "1.250"], "row 1: '1,5' has a decimal comma, but row 2"),
        (["4 stars"], "row 1: '4 stars' is not a finite number"),
        (["inf"], "not a finite number"),
    ],
)
def test_unclear_regression_targets(labelled, cells, message):
    with pytest.raises(DataError, match=message):
        labelled(cells, target="regression")
