"""Rows set aside, the accuracy matrix, and streams."""

import pytest
import torch

from hf_incremental.checkpoint.locate import attached
from hf_incremental.data import streams
from hf_incremental.tasks.tagging import entities
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD


def test_rows_set_aside_fill_the_matrix_and_are_never_trained_on(make_trainer):
    model, trained = tiny.classifier(), set()

    def note(module, args, kwargs):
        if module.training:
            trained.update(tuple(ids[ids != 0].tolist()) for ids in kwargs["input_ids"])

    model.register_forward_pre_hook(note, with_kwargs=True)
    for topics in (FIRST, SECOND):
        trainer = make_trainer(model, tiny.rows(topics, 100))
        metrics = trainer.train().metrics
    stored, record = attached(model).replay, trainer.history[-1]
    held = {tuple(row["input_ids"]) for row in stored if row["held_out"]}
    assert (len(held), len(stored), len(trained)) == (10, 50, 490)
    assert not held & trained
    assert (record["rows"], record["rows_set_aside"], record["retention"]["source"]) == (200, 4, "rows set aside")
    assert [(score["task"], score["rows"], score["before"]) for score in record["retention"]["scores"]] == [
        (1, 6, 1),
        (2, 4, 0),
    ]
    assert trainer.state.log_history[-1]["backward_transfer"] == metrics["backward_transfer"] == 0


@pytest.mark.parametrize(
    ("recipe", "held"),
    [({}, True), ({"replay": "none", "realign_head": False, "distill": "none", "protect": "none"}, False)],
)
def test_the_user_is_told_whether_the_limit_held(make_trainer, first_task, caplog, recipe, held):
    model, options = tiny.load(first_task), {"eval_dataset": tiny.rows(FIRST, seed=99)}
    trainer = make_trainer(
        model, tiny.rows(SECOND), recipe | {"max_forgetting": 0.05}, trainer_kwargs=options, num_train_epochs=8
    )
    before, metrics = tiny.accuracy(model, FIRST), trainer.train().metrics
    assert metrics["forgotten_in_task"] == pytest.approx(before - tiny.accuracy(model, FIRST), abs=0.03)
    assert metrics["forgetting_limit_held"] == held
    assert f"the limit of 5 points {'held' if held else 'was exceeded'}" in caplog.text
    if not held:
        assert set(trainer.history[-1]["retention"]["worst_labels"][0]["confused_with"]) <= set(SECOND)


def test_a_limit_that_cannot_be_checked_is_not_called_held(make_trainer, first_task, caplog):
    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND, 10), {"max_forgetting": 0.05})
    assert "forgetting_limit_held" not in trainer.train().metrics
    assert trainer.history[-1]["forgetting"] == {"measured": None, "limit": 0.05, "held": None}
    assert "could not be checked" in caplog.text


def test_a_stream_gives_the_model_of_the_same_rows(make_trainer, first_task, monkeypatch):
    rows, listed, streamed = (
        tiny.rows(SECOND).class_encode_column("label"),
        tiny.load(first_task),
        tiny.load(first_task),
    )
    make_trainer(listed, rows, max_steps=8).train()
    monkeypatch.setattr(streams, "IN_MEMORY_BYTES", 0)
    make_trainer(streamed, rows.to_iterable_dataset(), max_steps=8).train()
    assert tiny.same_weights(tiny.weights(listed), tiny.weights(streamed))


def test_an_endless_stream_is_read_only_as_far_as_training_goes(make_trainer, first_task):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield from tiny.rows(SECOND + THIRD).shuffle(0)

    trainer = make_trainer(tiny.load(first_task), Endless(), max_steps=6)
    trainer.train()
    assert (trainer.history[-1]["rows"], trainer.history[-1]["labels_added"]) == (96, SECOND + THIRD)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a O B-a B-a I-b", {("a", 0, 1), ("a", 3, 3), ("a", 4, 4), ("b", 5, 5)}),
        ("I-a I-a O I-a", {("a", 0, 1), ("a", 3, 3)}),
        ("B-a E-a I-a S-a U-b", {("a", 0, 1), ("a", 2, 2), ("a", 3, 3), ("b", 4, 4)}),
        ("NOUN NOUN", {("NOUN", 0, 0), ("NOUN", 1, 1)}),
    ],
)
def test_entities(tags, expected):
    assert entities(tags.split()) == expected
