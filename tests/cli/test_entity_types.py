"""A tagger's types: one that resembles another is questioned, and each is scored where a file tags it."""

import json

import pytest
import transformers

from hf_incremental import DataError
from tests import tiny
from tests.cli.test_task_types import FAST
from tests.conftest import _trainer
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import tagged


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config())
    trainer = _trainer(folder, model, tagged(FIRST), num_train_epochs=8)
    trainer.train()
    trainer.save_model()
    return folder


def called(topic, name):
    return tagged([topic], 1).map(lambda row: {"ner_tags": [tag.replace(topic, name) for tag in row["ner_tags"]]})


@pytest.fixture
def learn(tagger, make_trainer):
    def run(rows, **config):
        model = transformers.AutoModelForTokenClassification.from_pretrained(tagger)
        make_trainer(model, rows, config, num_train_epochs=1).train()
        return list(model.config.label2id)

    return run


@pytest.mark.parametrize("name", ["APP", "apples", "Apple"])
def test_a_second_name_for_an_old_type_is_refused(learn, name):
    with pytest.raises(DataError, match=f"100% of the words of the new type '{name}' as 'apple'.*trust_label_ids"):
        learn(called("apple", name))


def test_the_user_may_insist(learn):
    assert "B-apples" in learn(called("apple", "apples"), trust_label_ids=True)


@pytest.mark.parametrize(("topic", "name", "is_noted"), [("apple", "fruit", True), ("drum", "appliance", False)])
def test_the_words_decide_where_the_name_misleads(learn, caplog, topic, name, is_noted):
    assert f"B-{name}" in learn(called(topic, name))
    assert ("of the words of the new type" in caplog.text) == is_noted


def test_a_file_is_scored_on_the_types_that_it_tags(tagger, command, write):
    data = write("some.jsonl", tagged(["apple", "drum"], 2))
    found = json.loads(command("evaluate", "--model", tagger, "--data", data, "--json").out)
    assert {label: one["f1"] for label, one in found["labels"].items()} == {"apple": 1.0, "drum": 0.0}
    apples, drums = (found["labels"][label]["rows"] for label in ("apple", "drum"))
    assert found["f1"] == pytest.approx(2 * apples / (2 * apples + drums))
    assert "F1 of each: 'drum' 0.0%, 'apple' 100.0%" in command("evaluate", "--model", tagger, "--data", data).out


def test_a_file_without_entities_shows_false_ones(tagger, command, write):
    found = command("evaluate", "--model", tagger, "--data", write("none.jsonl", tagged([], 2)), "--json")
    assert json.loads(found.out)["f1"] == 0


def test_finding_a_new_type_turns_no_old_row_wrong(tagger, command, write, tmp_path):
    train, test, old = (write(f"{n}.jsonl", tagged(types, n)) for n, types in enumerate((SECOND, SECOND, FIRST), 1))
    done = command(
        "learn",
        "--model",
        tagger,
        "--train",
        train,
        "--eval",
        test,
        "--output",
        tmp_path / "new",
        *FAST,
        "--num-train-epochs",
        15,
    )
    each = json.loads(command("evaluate", "--model", tmp_path / "new", "--data", test, "--json").out)["labels"]
    assert list(each) == SECOND and all(f"{label!r} {one['f1']:.1%}" in done.out for label, one in each.items())
    assert min(one["f1"] for one in each.values()) > 0.9
    found = command("evaluate", "--model", tmp_path / "new", "--baseline", tagger, "--data", old, "--json")
    assert json.loads(found.out)["comparison"]["now_wrong"] == []
