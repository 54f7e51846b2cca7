from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import Trainer

from hf_incremental import FractionalDataRetention, ReplayBuffer, add_labels
from hf_incremental.checkpoint.locate import attached
from hf_incremental.data.examples import FeaturesAndLosses
from hf_incremental.strategies.replay.memory import keep
from hf_incremental.strategies.replay.schedule import MixedEpochs, replay_draws
from hf_incremental.tasks import task_type
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD


def stored(trainer):
    return Counter(attached(trainer.model).replay["label"])


def test_the_buffer_works_with_a_stock_trainer(make_trainer, stock_model):
    model, buffer = tiny.load(stock_model), ReplayBuffer(FractionalDataRetention(per_label=8))
    buffer.update(model, tiny.rows(FIRST), tiny.tokenizer())
    add_labels(model, SECOND)
    mixed = buffer.mix(model, tiny.tokenized(tiny.rows(SECOND), return_token_type_ids=True), tiny.tokenizer())
    make_trainer(model, mixed, cls=Trainer, num_train_epochs=20).train()
    assert (len(buffer), len(mixed)) == (24, 84)
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9


def test_rows_of_a_returning_label_compete_for_its_places(first_task):
    model, buffer = tiny.load(first_task), ReplayBuffer()
    old, new = tiny.rows(FIRST), tiny.rows(["apple"], seed=1)
    buffer.update(model, old, tiny.tokenizer())
    buffer.update(model, new, tiny.tokenizer())
    apples = [row for row in buffer.rows if row["label"] == "apple"]
    assert Counter(buffer.rows["label"]) == dict.fromkeys(FIRST, 10)
    assert 0 < sum(row["text"] in new["text"][:] for row in apples) < 10
    assert sum(row["weight"] for row in apples) == pytest.approx(60)


def test_a_corrected_label_replaces_the_stored_row(first_task):
    model, buffer = tiny.load(first_task), ReplayBuffer()
    for label in ("apple", "boat"):
        buffer.update(model, Dataset.from_dict({"text": ["boata"], "label": [label]}), tiny.tokenizer())
    assert buffer.rows["label"][:] == ["boat"]


def test_the_budget_carries_over_until_another_is_given(make_trainer):
    model = tiny.classifier()
    make_trainer(model, tiny.rows(FIRST), {"replay_per_label": 20}).train()
    trainer = make_trainer(model, tiny.rows(SECOND))
    trainer.train()
    assert stored(trainer) == dict.fromkeys(FIRST + SECOND, 20)
    trainer = make_trainer(model, tiny.rows(THIRD), {"replay_per_label": 3})
    trainer.train()
    assert stored(trainer) == dict.fromkeys(FIRST + SECOND + THIRD, 3)


@pytest.mark.parametrize(
    ("config", "added"),
    [({"replay": "fdr", "fdr_fraction": 0.5}, 15), ({"replay": "border_control", "border_top_k": 4}, 8)],
)
def test_the_published_forms_add_rows_with_each_task(make_trainer, first_task, config, added):
    trainer = make_trainer(tiny.load(first_task), tiny.rows(["apple"], seed=1), config)
    trainer.train()
    assert stored(trainer) == {"apple": 10 + added, "boat": 10, "cloud": 10}


@pytest.mark.parametrize("strategy", ["random", "group_by_length", "sequential"])
def test_each_epoch_mixes_all_new_rows_with_other_replay_rows(strategy):
    order = MixedEpochs(np.random.default_rng(0).integers(3, 60, 500), 301, 90, strategy, 8, seed=0)
    epochs = []
    for epoch in (0, 1, 0):
        order.set_epoch(epoch)
        epochs.append(np.array(list(order)))
        assert len(epochs[-1]) == len(order) == 391
        assert sorted(epochs[-1][epochs[-1] < 301]) == list(range(301))
        assert all((part >= 301).any() for part in np.array_split(epochs[-1], 4))
    assert np.array_equal(epochs[0], epochs[2])
    assert not np.array_equal(epochs[0] < 301, epochs[1] < 301)
    assert not set(epochs[0][epochs[0] >= 301]) & set(epochs[1])


def test_grouping_removes_most_padding():
    lengths = np.random.default_rng(0).integers(3, 60, 1024)
    order = np.array(list(MixedEpochs(lengths, 1024, 0, "group_by_length", 16, seed=0)))
    assert 16 * lengths[order].reshape(-1, 16).max(1).sum() < 1.1 * lengths.sum()


def test_replay_follows_the_task_and_not_the_history():
    assert replay_draws(1000, 600) == replay_draws(1000, 60000) == 500
    assert replay_draws(100000, 20) == 160
    assert replay_draws(1000, 0) == 0


def test_storing_no_rows_holds_until_rows_are_asked_for(make_trainer):
    model = tiny.classifier()
    for topics, config in ((FIRST, {"replay": "none"}), (SECOND, {}), (THIRD, {"replay_per_label": 4})):
        make_trainer(model, tiny.rows(topics), config).train()
    assert [task["replay_rows"] for task in attached(model).tasks] == [0, 0, 4]


def test_mixing_leaves_the_buffer_as_it_is(first_task):
    model, buffer, rows = tiny.load(first_task), ReplayBuffer(), tiny.rows(FIRST)
    buffer.update(model, rows, tiny.tokenizer())
    before = buffer.rows.to_list()
    assert len(buffer.mix(model, rows, tiny.tokenizer())) == len(rows)
    assert (len(before), buffer.rows.to_list()) == (30, before)


def test_a_stored_example_without_labels_stays_when_nothing_competes_with_it():
    model = tiny.classifier(problem_type="multi_label_classification", id2label=dict(enumerate(FIRST)))
    rows = Dataset.from_dict({"text": ["applea", "boata", "the"], "label": [["apple"], ["boat"], []]})
    examples = task_type(model).encode(rows, tiny.tokenizer())
    found = FeaturesAndLosses(torch.eye(3), torch.ones(3))
    stored = [{"task": 1, "weight": 4.0}, {"task": 1, "weight": 7.0}]
    kept, _ = keep(FractionalDataRetention(per_label=2), examples, found, (stored, []), task=2, trim=False)
    assert [(record["label"], record["weight"]) for record in kept] == [(["apple"], 1), (["boat"], 4), ([], 7)]
