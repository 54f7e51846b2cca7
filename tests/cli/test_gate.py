import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from hf_incremental import IncrementalError, add_labels
from hf_incremental.cli.gate import compare
from tests import tiny
from tests.checkpoint import stored
from tests.cli.test_task_types import saved
from tests.tiny import FIRST, SECOND
from tests.trainer import test_language as language
from tests.trainer import test_task_types as heads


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
    found = json.loads(failed.out)["comparison"]
    assert (len(found.pop("labels")), len(found.pop("now_wrong")), found.pop("failed_labels")) == (3, 10, [])
    del found["now_right"]
    assert found == pytest.approx(
        {"measure": "accuracy", "rows": 30, "baseline": 1, "model": 2 / 3, "drop": 1 / 3}
        | {"max_drop": 0.02, "passed": False, "max_label_drop": None}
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


@pytest.mark.parametrize("task", ["multi-label", "token-classification", "regression", "causal-lm"])
def test_each_task_type_passes_against_itself(command, write, task):
    folder, rows = Path(stored.__file__).with_name("format_1") / task, stored.KINDS[task][1](FIRST)
    data = write("test.jsonl", rows.select_columns("text") if task == "causal-lm" else rows)
    done = command("evaluate", "--model", folder, "--baseline", folder, "--data", data, "--max-drop", 0, "--json")
    comparison = json.loads(done.out)["comparison"]
    assert (comparison["measure"], comparison["passed"]) == (
        "loss" if task in ("regression", "causal-lm") else "f1",
        True,
    )


@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5"])
def test_losses_are_compared_only_on_the_same_tokens(command, write, tmp_path, kind):
    model, tokenizer = language.language_model(kind), language.tokenizer()
    old = saved(model, tokenizer, tmp_path / "old")
    tokenizer.add_tokens(["zebra"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    gated = ("evaluate", "--model", saved(model, tokenizer, tmp_path / "new"), "--baseline", old, "--data")
    for word, status in (("boata", 0), ("zebra", 2)):
        texts = [f"{word} {word} {word} {one}" for one in tiny.FILLERS]
        done = command(
            *gated,
            write(
                "test.csv", Dataset.from_dict({"text": texts} | {"label": texts} if kind == "t5" else {"text": texts})
            ),
        )
        assert (done.status, "different tokens" in done.err) == (status, bool(status)), done.err


def test_a_loss_that_is_no_number_is_still_json(command, write, tmp_path):
    model = tiny.classifier(id2label={0: "stars"}, problem_type="regression")
    model.classifier.bias.data.fill_(math.inf)
    data = write("stars.csv", heads.scored(FIRST))
    done = command("evaluate", "--model", saved(model, tiny.tokenizer(), tmp_path / "broken"), "--data", data, "--json")
    assert json.loads(done.out)["loss"] is None


def test_a_baseline_without_its_state_gets_advice_that_works(command, write, first_task, tmp_path):
    old = shutil.copytree(first_task, tmp_path / "old", ignore=shutil.ignore_patterns("incremental"))
    gated = ("evaluate", "--model", first_task, "--baseline", old, "--data", write("test.csv", tiny.rows(FIRST, 3)))
    assert "remove incremental_state_id" in command(*gated).err
    config = json.loads((old / "config.json").read_text())
    del config["incremental_state_id"]
    (old / "config.json").write_text(json.dumps(config))
    assert command(*gated).status == 0
