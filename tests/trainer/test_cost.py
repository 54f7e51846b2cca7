"""The work that a trainer spares itself changes no result."""

from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset, concatenate_datasets
from torch.nn import functional

from hf_incremental import IncrementalTrainer
from hf_incremental.checkpoint.locate import attached
from hf_incremental.data import DatasetInputs, tokens
from hf_incremental.evaluation import retention
from hf_incremental.strategies.replay import schedule
from hf_incremental.strategies.shutoff.activations import Activations
from hf_incremental.trainer import evaluation
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD


def passes(model):
    """Fills with whether each forward pass trains, and its attention mask."""
    seen = []
    model.register_forward_pre_hook(
        lambda one, _, inputs: seen.append((one.training, inputs["attention_mask"])), with_kwargs=True
    )
    return seen


@pytest.mark.parametrize("sorted_rows", [7, 4096])
def test_predictions_keep_the_order_of_the_rows(make_trainer, first_task, monkeypatch, sorted_rows):
    monkeypatch.setattr(evaluation, "SORTED_ROWS", sorted_rows)
    model, rows, given = tiny.load(first_task), tiny.rows(FIRST, 70, seed=1).shuffle(0), []
    metrics = {"compute_metrics": lambda output: given.append(output) or {}}
    trainer, seen = make_trainer(model, None, trainer_kwargs=metrics), passes(model)
    output = trainer.predict(rows)
    assert max(len(mask) for _, mask in seen) == min(sorted_rows, trainer.args.per_device_eval_batch_size)
    assert (sum(int((mask == 0).sum()) for _, mask in seen) < 50) == (sorted_rows > 8)
    expected, ids = tiny.logits(model, rows), torch.tensor([model.config.label2id[name] for name in rows["label"]])
    for found in (output, *given):
        np.testing.assert_allclose(found.predictions, expected, atol=1e-4)
        assert found.label_ids.tolist() == ids.tolist()
    assert output.metrics["test_loss"] == pytest.approx(float(functional.cross_entropy(expected, ids)), rel=1e-3)
    unlabelled = trainer.predict(rows.remove_columns("label"))
    np.testing.assert_allclose(unlabelled.predictions, expected, atol=1e-4)
    assert unlabelled.label_ids is None


def test_the_loss_of_sorted_rows_leaves_out_unknown_labels(make_trainer, first_task):
    model, known = tiny.load(first_task), tiny.rows(FIRST, seed=1)
    long = Dataset.from_dict({"text": ["the " * 25] * 90, "label": ["unheard of"] * 90})
    trainer = make_trainer(model, None)
    expected = trainer.evaluate(known)["eval_loss"]
    assert trainer.evaluate(concatenate_datasets([long, known]))["eval_loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"include_for_metrics": ["loss"]},
        {"dataloader_num_workers": 1},
        {"trainer_kwargs": {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.sum()}},
    ],
)
def test_whoever_watches_the_batches_gets_them_as_they_come(make_trainer, first_task, options):
    model = tiny.load(first_task)
    trainer, seen = make_trainer(model, None, per_device_eval_batch_size=10, **options), passes(model)
    trainer.evaluate(tiny.rows(FIRST))
    assert {len(mask) for _, mask in seen} == {10}


@pytest.mark.parametrize("size", [1, 3])
def test_a_lowered_batch_size_bounds_the_memory(make_trainer, first_task, size):
    model = tiny.load(first_task)
    trainer, seen = make_trainer(model, None, per_device_eval_batch_size=size), passes(model)
    trainer.evaluate(tiny.rows(FIRST))
    assert max(mask.numel() for _, mask in seen) == size * max(mask.shape[1] for _, mask in seen)
    assert size > 1 or len(seen) == 90


def test_a_loss_of_the_users_own_sees_every_token(make_trainer, first_task):
    widths = []

    class Watching(IncrementalTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            def note(_, __, output):
                widths.append(output.last_hidden_state.shape[1] == inputs["input_ids"].shape[1])

            with model.bert.register_forward_hook(note):
                return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND), cls=Watching)
    trainer.train()
    trainer.evaluate(tiny.rows(SECOND))
    assert set(widths) == {True}


def test_batches_are_sorted_unless_that_is_turned_off(make_trainer, first_task):
    padding = {}
    for sort in (True, False):
        seen = passes(model := tiny.load(first_task))
        make_trainer(model, tiny.rows(SECOND, 100), {"sort_batches": sort}).train()
        padding[sort] = sum(int((mask == 0).sum()) for training, mask in seen if training)
    assert padding[True] < padding[False] / 3


@pytest.mark.parametrize("side", ["left", "right"])
def test_kept_tokens_are_the_tokenizers(monkeypatch, side):
    monkeypatch.setattr(tokens, "KEPT_TOKENS", 5000)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer, texts = tiny.tokenizer(padding_side=side, model_input_names=names), tiny.rows(FIRST, 250)["text"][:]
    rows = DatasetInputs(Dataset.from_dict({"text": texts, "text_pair": texts[::-1]}), tiny.classifier(), tokenizer)
    assert 0 < len(rows._tokens) < len(rows)
    for positions in ([300, 0, 255, 256, 0], [749, 3], [511, 512]):
        pairs = ([values[at] for at in positions] for values in (texts, texts[::-1]))
        expected = tokenizer(*pairs, padding=True, return_tensors="pt")
        torch.testing.assert_close(rows.batch(positions), dict(expected))


@pytest.fixture
def long_history(make_trainer):
    trainer = make_trainer(tiny.classifier(), tiny.rows(FIRST + SECOND, 100), {"replay_per_label": 40})
    trainer.train()
    return trainer.model


def stored(model):
    return sorted((row["label"], row["text"], row["held_out"], row["weight"]) for row in attached(model).replay)


def test_rows_that_no_step_draws_are_not_read_and_stay_stored(make_trainer, long_history, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_REPLAY_ROWS", 10)
    model, before, seen = long_history, stored(long_history), passes(long_history)
    make_trainer(model, tiny.rows(THIRD, 20), {"replay_per_label": 40, "protect": "none"}).train()
    read = sum(len(mask) for training, mask in seen if not training)
    # The new rows, 10 draws in each of two epochs, and the rows set aside, before and after.
    assert read == 2 * (20 + 20 + 10)
    after = [row for row in stored(model) if row[0] not in THIRD]
    assert [row[:3] for row in after] == [row[:3] for row in before]
    assert [row[3] for row in after] == pytest.approx([row[3] for row in before])
    assert tiny.accuracy(model, FIRST + SECOND + THIRD) > 0.9


def test_a_lower_budget_and_a_returning_label_reach_resting_rows(make_trainer, long_history, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_REPLAY_ROWS", 10)
    for rows, budget in ((tiny.rows(["apple"], 20, seed=5), 40), (tiny.rows(THIRD, 20), 6)):
        make_trainer(long_history, rows, {"replay_per_label": budget}).train()
        assert set(Counter(row[0] for row in stored(long_history)).values()) == {budget}


def test_many_rows_set_aside_are_sampled_unless_a_limit_is_stated(make_trainer, long_history, monkeypatch):
    monkeypatch.setattr(retention, "MEASURED_ROWS", 6)
    sizes = []
    for seed, config in enumerate([{}, {"max_forgetting": 0.5}]):
        (trainer := make_trainer(long_history, tiny.rows(THIRD, 50, seed), config)).train()
        sizes.append([score["rows"] for score in trainer.history[-1]["retention"]["scores"]])
    assert sizes[0] == [5, 1]
    assert sizes[1][0] == 10


def test_beta_sees_every_token(make_trainer, first_task, monkeypatch):
    widths, watch = set(), Activations._weights_of

    def noted(self, values, is_source):
        widths.update(values.shape[1:-1])
        return watch(self, values, is_source)

    monkeypatch.setattr(Activations, "_weights_of", noted)
    make_trainer(tiny.load(first_task), tiny.rows(SECOND), {"protect": "shutoff"}).train()
    assert min(widths) > 1
