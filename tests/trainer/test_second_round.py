"""The second round of an ordinary script: integer labels, with `num_labels` and `id2label` given to the loader."""

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from transformers import Trainer

from hf_incremental import CheckpointError, DataError, IncrementalTrainer
from hf_incremental.checkpoint.locate import attached
from tests import tiny
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import metrics_of, tagged, with_two_topics

ORDERS = {
    "appended": FIRST + SECOND,
    "interleaved": ["drum", "apple", "eagle", "cloud", "boat"],
    "only the new": SECOND,
    "the same number": ["eagle", "apple", "drum"],
}


def numbered(topics, names):
    rows = tiny.tokenized(tiny.rows(topics))
    return Dataset.from_dict(rows[:] | {"label": [names.index(name) for name in rows["label"]]})


def load(folder, names, auto=transformers.AutoModelForSequenceClassification):
    ids = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
    return auto.from_pretrained(folder, num_labels=len(names), ignore_mismatched_sizes=True, **ids)


def labels(model):
    return list(model.config.id2label.values())


@pytest.mark.parametrize("cls", [Trainer, IncrementalTrainer])
@pytest.mark.parametrize("order", ORDERS)
def test_the_users_ids_hold_and_old_labels_are_kept(make_trainer, first_task, tmp_path, cls, order):
    names = ORDERS[order]
    trainer = make_trainer(
        load(first_task, names), numbered(SECOND, names), cls=cls, num_train_epochs=20 if cls is Trainer else 2
    )
    trainer.train()
    trainer.save_model(tmp_path / "second")
    model = tiny.load(tmp_path / "second")
    assert labels(model)[: len(names)] == names
    assert tiny.accuracy(model, SECOND) > 0.9
    if cls is IncrementalTrainer:
        assert tiny.accuracy(model, FIRST) > 0.9
        assert [set(task["labels_added"]) for task in make_trainer(model, None).history] == [set(FIRST), set(SECOND)]
        assert len(attached(model).lineage["ancestors"]) >= 1


@pytest.mark.parametrize("start", ["first_task", "stock_model"])
@pytest.mark.parametrize("names", [ORDERS["interleaved"], FIRST[::-1]])
def test_the_old_outputs_are_back_before_training(make_trainer, request, start, names):
    folder, rows = request.getfixturevalue(start), tiny.rows(FIRST, seed=1)
    make_trainer(model := load(folder, names), None)
    assert labels(model) == names
    expected = tiny.logits(tiny.load(folder), rows)
    torch.testing.assert_close(tiny.logits(model, rows)[:, [names.index(name) for name in FIRST]], expected)


def test_another_numbering_learns_the_same_model(make_trainer, first_task):
    names, test, config = ORDERS["interleaved"], tiny.rows(FIRST + SECOND, seed=1), {"replay": "none"}
    plain, renumbered = tiny.load(first_task), load(first_task, names)
    for model in (plain, renumbered):
        make_trainer(model, tiny.rows(SECOND), config, learning_rate=0).train()
    order = [names.index(name) for name in labels(plain)]
    for key in ("counts", "means"):
        torch.testing.assert_close(
            attached(renumbered).statistics[key][order], attached(plain).statistics[key], atol=1e-4, rtol=0
        )
    assert torch.equal(tiny.logits(renumbered, test)[:, order].argmax(1), tiny.logits(plain, test).argmax(1))


def test_num_labels_alone_keeps_the_old_names(make_trainer, first_task):
    model = tiny.load(first_task, num_labels=5, ignore_mismatched_sizes=True)
    make_trainer(model, numbered(SECOND, FIRST + SECOND)).train()
    assert labels(model) == [*FIRST, "LABEL_3", "LABEL_4"]
    assert tiny.accuracy(model, FIRST) > 0.9


def test_unnamed_outputs_take_the_names_of_a_later_round(make_trainer, tmp_path):
    trainer = make_trainer(tiny.classifier(num_labels=3), numbered(FIRST, FIRST))
    trainer.train()
    trainer.save_model(tmp_path / "first")
    make_trainer(model := load(tmp_path / "first", FIRST + SECOND), numbered(SECOND, FIRST + SECOND)).train()
    assert labels(model) == FIRST + SECOND
    assert set(attached(model).replay["label"]) == set(FIRST + SECOND)
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9


@pytest.mark.parametrize("kind", ["roberta", "gpt2", "lora", "new lora"])
def test_other_heads_and_adapters(make_trainer, tmp_path, kind):
    names, settings = ORDERS["interleaved"], peft.LoraConfig(task_type="SEQ_CLS")
    model = tiny.classifier("bert" if "lora" in kind else kind)
    model.base_model.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(tiny.load(tmp_path / "base"), settings) if kind == "lora" else model
    trainer = make_trainer(model, tiny.rows(FIRST), num_train_epochs=4)
    trainer.train()
    trainer.save_model(tmp_path / "first")
    model = load(tmp_path / ("base" if kind == "lora" else "first"), names)
    if kind == "lora":
        model = peft.PeftModel.from_pretrained(
            model, tmp_path / "first", is_trainable=True, ignore_mismatched_sizes=True
        )
    model = peft.get_peft_model(model, settings) if kind == "new lora" else model
    make_trainer(model, numbered(SECOND, names), num_train_epochs=4).train()
    assert labels(model) == names
    assert tiny.accuracy(model, FIRST + SECOND) > 0.85


@pytest.mark.parametrize("task", ["multi-label", "tagger"])
def test_other_task_types(make_trainer, tmp_path, task):
    if task == "tagger":
        auto, rows, names = (
            transformers.AutoModelForTokenClassification,
            tagged,
            ["O", *(f"B-{one}" for one in ORDERS["interleaved"])],
        )
        model = auto.from_config(tiny.config())
    else:
        auto, rows, names = transformers.AutoModelForSequenceClassification, with_two_topics, ORDERS["interleaved"]
        model = tiny.classifier(problem_type="multi_label_classification")
    trainer = make_trainer(model, rows(FIRST), num_train_epochs=6)
    trainer.train()
    trainer.save_model(tmp_path / "first")
    make_trainer(model := load(tmp_path / "first", names, auto), rows(SECOND, 1), num_train_epochs=6).train()
    assert labels(model) == names
    assert metrics_of(model, rows(FIRST + SECOND if task == "tagger" else FIRST, 2))["f1"] > 0.9


@pytest.mark.parametrize("start", ["first_task", "stock_model"])
@pytest.mark.parametrize("topics", [FIRST + SECOND, FIRST])
def test_ids_that_contradict_the_model_stop_the_task(make_trainer, request, start, topics):
    model = tiny.load(folder := request.getfixturevalue(start))
    with pytest.raises(DataError, match="pass that numbering as `id2label`"):
        make_trainer(model, numbered(topics, ["boat", "cloud", "drum", "apple", "eagle"])).train()
    assert tiny.same_weights(tiny.weights(model), tiny.weights(tiny.load(folder)))


def test_ids_that_a_weak_model_gets_wrong_do_not(make_trainer):
    model = tiny.classifier(id2label=dict(enumerate(FIRST)))
    model.classifier.weight.data *= 0.01
    model.classifier.bias.data[0] = 1
    make_trainer(model, numbered(FIRST + SECOND, FIRST + SECOND)).train()
    assert tiny.accuracy(model, FIRST) > 0.9


def test_renaming_by_id2label_is_told_from_a_new_label(make_trainer, first_task):
    model = load(first_task, ["pear", "boat", "cloud"])
    with pytest.raises(DataError, match=r"rows of 'pear' as 'apple'.*rename_label"):
        make_trainer(model, numbered(FIRST, FIRST)).train()


@pytest.mark.parametrize("start", ["first_task", "stock_model"])
def test_a_model_that_was_trained_since_it_was_loaded_keeps_its_head(make_trainer, request, start):
    names = ORDERS["interleaved"]
    make_trainer(model := load(request.getfixturevalue(start), names), numbered(names, names), cls=Trainer).train()
    before = tiny.weights(model)
    if start == "first_task":
        with pytest.raises(CheckpointError, match="other weights"):
            make_trainer(model, None)
    else:
        make_trainer(model, None)
    assert tiny.same_weights(before, tiny.weights(model)) and labels(model) == names
