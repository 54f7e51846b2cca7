import json
import math

import pytest
import torch
from datasets import Dataset

from hf_incremental import IncrementalError, add_labels
from hf_incremental.cli.gate import compare
from tests import tiny
from tests.tiny import FIRST, SECOND


def scored(value, measure="accuracy"):
    return {"rows": 200, measure: value} | ({} if measure == "loss" else {measure: 0.5, f"old_{measure}": value})


@pytest.mark.parametrize("measure", ["accuracy", "f1"])
def test_a_fall_of_exactly_the_limit_passes_and_one_row_more_fails(measure):
    for right in range(3, 101):
        statuses = [
            compare(scored(right / 100, measure), scored((right - lost) / 100, measure), 0.02).status for lost in (2, 3)
        ]
        assert statuses == [0, 1]


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [(50, 51, 0), (50, 51.1, 1), (0.1, 0.11, 1), (3, 2, 0), (0, 0, 0), (0, 1e-3, 1), (1, math.nan, 1)],
)
def test_a_loss_may_rise_by_a_fraction_of_itself(before, after, status):
    comparison = compare(scored(before, "loss"), scored(after, "loss"), 0.02)
    assert comparison.status == status
    assert json.loads(json.dumps(comparison.as_json(), allow_nan=False))["passed"] == (status == 0)
    assert "allows a rise of 2%" in str(comparison)


@pytest.mark.parametrize(
    ("before", "after", "limit", "message"),
    [
        (scored(0.9), scored(0.1), 2.0, "give 0.02"),
        (scored(0.9), scored(0.1, "loss"), 0.02, "same task type"),
        (scored(math.inf, "loss"), scored(1.0, "loss"), 0.02, "a model that works"),
    ],
)
def test_a_gate_that_would_mean_nothing_is_a_mistake(before, after, limit, message):
    with pytest.raises(IncrementalError, match=message):
        compare(before, after, limit)


@pytest.fixture
def worse(stock_model, tmp_path):
    """It has two more labels, and never says "apple"."""
    model = tiny.load(stock_model)
    add_labels(model, SECOND)
    with torch.no_grad():
        model.classifier.bias[0] = -100
    model.save_pretrained(tmp_path / "worse")
    tiny.tokenizer().save_pretrained(tmp_path / "worse")
    return tmp_path / "worse"


def test_the_command_gates_on_the_baselines_labels(command, write, stock_model, worse):
    data = write("test.csv", tiny.rows(FIRST + SECOND, 10, seed=5))
    alone = ("evaluate", "--model", worse, "--data", data, "--baseline", stock_model)
    told = command(*alone)
    assert (told.status, "a fall of 33.33 points" in told.out, "Passed" in told.out) == (0, True, False)
    assert command(*alone, "--max-drop", 0.4).status == 0
    failed = command(*alone, "--max-drop", 0.02, "--json")
    assert failed.status == 1
    assert json.loads(failed.out)["comparison"] == pytest.approx(
        {"measure": "accuracy", "rows": 30, "baseline": 1, "model": 2 / 3, "drop": 1 / 3}
        | {"max_drop": 0.02, "passed": False}
    )


def test_without_rows_of_old_labels_nothing_passes(command, write, stock_model, worse):
    data = write("new.csv", tiny.rows(SECOND, 5))
    done = command("evaluate", "--model", worse, "--data", data, "--baseline", stock_model, "--max-drop", 0.5)
    assert (done.status, done.out, "No row of --data" in done.err) == (2, "", True)


def test_outputs_that_the_baseline_never_learned_are_not_old(command, write, make_trainer, tmp_path, worse):
    trainer = make_trainer(tiny.classifier(id2label=dict(enumerate(FIRST + SECOND))), tiny.rows(FIRST))
    trainer.train()
    trainer.save_model(tmp_path / "old")
    data = write("test.csv", tiny.rows(FIRST + SECOND, 10, seed=5))
    done = command("evaluate", "--model", worse, "--data", data, "--baseline", tmp_path / "old", "--json")
    assert json.loads(done.out)["comparison"]["rows"] == 30


def test_a_regression_is_gated_by_its_squared_error(command, write, tmp_path, stock_model):
    for name, answer in (("near", 2.0), ("far", 3.0)):
        model = tiny.classifier(id2label={0: "stars"}, problem_type="regression")
        with torch.no_grad():
            model.classifier.weight.zero_()
            model.classifier.bias.fill_(answer)
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    data = write("stars.csv", Dataset.from_dict({"text": ["the a", "my of"], "label": [1.5, 0.5]}))
    gated = ("evaluate", "--model", tmp_path / "far", "--data", data, "--max-drop", 2, "--baseline")
    done = command(*gated, tmp_path / "near")
    assert (done.status, "a rise of 240%" in done.out) == (1, True)
    other = command(*gated, stock_model)
    assert (other.status, "same task type" in other.err) == (2, True)


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-drop", "0.02"],
        ["--baseline", "", "--max-drop", "0.02"],
        ["--baseline", "old", "--max-drop", "nan"],
        ["--baseline", "old", "--max-drop", "-0.1"],
    ],
)
def test_unsound_flags_are_refused_before_a_model_is_loaded(command, flags):
    done = command("evaluate", "--model", "./absent", "--data", "absent.csv", *flags)
    assert (done.status, "--max-drop" in done.err or "--baseline" in done.err) == (2, True)
