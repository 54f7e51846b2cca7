"""The fused updates, against the equations written out."""

import tempfile
from types import SimpleNamespace

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_incremental import FisherShutoffCallback
from hf_incremental.strategies.shutoff import activations, pull_back
from hf_incremental.strategies.shutoff.pull_back import HeldWeights
from tests import tiny
from tests.trainer.test_language import language_model
from tests.trainer.test_task_types import as_stock


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16, torch.float64])
def held(request, monkeypatch):
    """Tensors that share windows, span several, lie in memory in another order, and have few held rows."""
    monkeypatch.setattr(pull_back, "_TABLE_ROWS", 100)
    monkeypatch.setattr(pull_back, "_CPU_WINDOW", 1024)
    shapes = [(), (3,), (70, 41), (256,), (300, 20), (4, 6, 5, 5)]
    weights, anchors = ([torch.randn(shape).to(request.param) for shape in shapes] for _ in range(2))
    weights[-1] = weights[-1].to(memory_format=torch.channels_last)
    masks = [torch.rand(shape) < 0.5 for shape in shapes]
    masks[-2] &= torch.rand(300, 1) < 0.2
    found = HeldWeights(weights, anchors, masks)
    assert list(found._tables) == [4]
    # Training goes on after the weights are taken hold of.
    weights[-2] += 1
    return found, weights, anchors, masks


def test_four_pulls_follow_equation_8(held):
    held, weights, anchors, masks = held
    before, betas = [values.clone() for values in weights], torch.rand(len(weights)) / 2
    for steps_left in (3, 2, 1, 0):
        held.pull(betas, steps_left)
    for values, start, anchor, mask, beta in zip(weights, before, anchors, masks, betas, strict=True):
        expected = start.double()
        for _ in range(4):
            expected = expected - beta * mask * (expected - anchor)
        torch.testing.assert_close(values, expected.to(values))
        assert torch.equal(values[~mask], start[~mask])


def test_restoring_and_zeroing_are_exact(held):
    held, weights, anchors, masks = held
    expected = list(map(torch.where, masks, anchors, weights, strict=True))
    held.restore()
    assert all(map(torch.equal, weights, expected, strict=True))
    gradients = [torch.ones_like(values) for values in weights]
    held.zero([None, *gradients[1:]])
    assert all(torch.equal(values == 0, mask) for values, mask in zip(gradients[1:], masks[1:], strict=True))


def test_a_small_pull_back_does_not_round_away_in_bfloat16():
    anchor = (1 + torch.rand(5000) / 2).bfloat16()
    weights = (anchor + torch.rand(5000) / 4).bfloat16()
    start, held = (weights - anchor).float().mean(), HeldWeights([weights], [anchor], [torch.ones(5000) > 0])
    assert torch.equal(weights.lerp(anchor, 4e-3), weights)
    for steps_left in reversed(range(1000)):
        held.pull(torch.tensor([1e-3]), steps_left)
    assert (weights - anchor).float().mean() / start == pytest.approx(0.999**1000, rel=0.05)


def begun(model, device="cpu"):
    """A callback that shuts off every weight, and the arguments of its events."""
    importance = {name: torch.ones_like(values) for name, values in model.named_parameters()}
    callback = FisherShutoffCallback(model, importance, share=1, mode="regularised")
    args = Trainer(model, TrainingArguments(tempfile.gettempdir(), use_cpu=device == "cpu")).args
    return callback, (args, SimpleNamespace(max_steps=9, global_step=0), None)


def check_a_skipped_step(device, fused):
    model = torch.nn.Linear(3, 2, device=device)
    callback, event = begun(model, device)
    callback.on_train_begin(*event)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=fused)
    scaler = optimizer.scaler = torch.amp.GradScaler(device)
    model.weight.data += 1
    for factor in (torch.inf, 1.0):
        before = model.weight.detach().clone()
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1, 3, device=device)).sum() * factor).backward()
        callback.on_pre_optimizer_step(*event, optimizer=optimizer)
        scaler.step(optimizer)
        scaler.update()
        callback.on_optimizer_step(*event, optimizer=optimizer)
        torch.testing.assert_close(before - model.weight, torch.full_like(before, 0.1 * (factor == 1)))


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_float16_step_pulls_nothing_back(fused):
    check_a_skipped_step("cpu", fused)


@pytest.mark.parametrize("target_length", [5, 7])
def test_neither_side_of_an_encoder_decoder_counts_its_padding(target_length):
    model, found = language_model("t5", dropout_rate=0).train(), []
    callback, event = begun(model)
    callback.on_train_begin(*event)
    rows = [(torch.randint(4, 30, (1, n)), torch.randint(4, 30, (1, m))) for n, m in ((5, 2), (3, target_length))]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([row[side][0] for row in rows], True, pad) for side, pad in enumerate([0, -100])
    )
    for batches in (rows, [(ids, labels)]):
        for source, target in batches:
            model(input_ids=source, attention_mask=source != 0, labels=target)
        callback.on_optimizer_step(*event)
        found.append(callback.betas)
    torch.testing.assert_close(*found)


def test_inputs_that_wait_as_on_a_gpu_give_the_same_betas(monkeypatch):
    model, found = language_model("llama", num_hidden_layers=3).train(), []
    callback, event = begun(model)
    callback.on_train_begin(*event)
    batches = [torch.randint(0, 5, (3, length)) for length in (6, 6, 4)]
    for small in (0, 1000):
        monkeypatch.setattr(activations, "_CPU_SMALL", small)
        monkeypatch.setattr(activations, "_WAITING", 3000)
        for ids in batches:
            model(input_ids=ids, attention_mask=ids != 0)
        assert bool(callback._activations._waiting) == bool(small)
        callback.on_optimizer_step(*event)
        found.append(callback.betas)
    torch.testing.assert_close(*found)


def test_a_tensor_that_is_wholly_shut_off_gets_no_gradient(make_trainer):
    model, with_gradients = tiny.classifier(id2label=dict(enumerate(tiny.FIRST))), set()

    class Note(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            with_gradients.update(name for name, values in model.named_parameters() if values.grad is not None)

    importance = {name: torch.ones_like(values) for name, values in model.bert.named_parameters("bert")}
    importance["bert.pooler.dense.bias"][0] = 0
    callbacks = [FisherShutoffCallback(model, importance, share=1, mode="hard"), Note]
    rows = as_stock(model, tiny.rows(tiny.FIRST, 3))
    make_trainer(model, rows, cls=Trainer, trainer_kwargs={"callbacks": callbacks}).train()
    assert with_gradients == {"bert.pooler.dense.bias", "classifier.weight", "classifier.bias"}
    assert all(values.requires_grad for values in model.parameters())
