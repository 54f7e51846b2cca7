"""The callback, with a stock `Trainer`."""

import copy

import pytest
import torch
from transformers import Trainer, TrainerCallback

from hf_incremental import FisherShutoffCallback, IncrementalError, add_labels, compute_fisher
from hf_incremental.strategies.shutoff import pull_back
from hf_incremental.strategies.shutoff.hard import zeroing_hook
from tests import tiny


@pytest.fixture
def prepared(stock_model):
    model = tiny.load(stock_model, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    importance = compute_fisher(model, tiny.rows(tiny.FIRST), tiny.tokenizer())
    add_labels(model, tiny.SECOND)
    rows = tiny.tokenized(tiny.rows(tiny.SECOND, 8)).map(lambda row: {"label": model.config.label2id[row["label"]]})
    return model, importance, rows


def one_sgd_step(make_trainer, model, rows, callback, max_grad_norm):
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "max_grad_norm": max_grad_norm}
    make_trainer(model, rows, cls=Trainer, trainer_kwargs={"callbacks": [callback]}, **settings).train()


def batch_of(rows):
    batch = tiny.tokenizer().pad(rows.remove_columns("label").to_list(), return_tensors="pt")
    return {**batch, "labels": torch.tensor(rows["label"][:])}


def test_hard_frozen_weights_stay_bit_identical_under_weight_decay(make_trainer, prepared):
    model, importance, rows = prepared
    before, callback = tiny.weights(model), FisherShutoffCallback(model, importance, mode="hard")
    make_trainer(
        model, rows, cls=Trainer, trainer_kwargs={"callbacks": [callback]}, weight_decay=0.5, max_steps=5
    ).train()
    for name, mask in callback.masks.items():
        assert torch.equal(model.get_parameter(name)[mask], before[name][mask])
    name = "bert.encoder.layer.0.intermediate.dense.weight"
    assert 0 < callback.masks[name].float().mean() < 1
    assert (model.get_parameter(name) != before[name])[~callback.masks[name]].all()
    assert not callback.masks["classifier.weight"][3:].any()


class Meddler(TrainerCallback):
    """Does `action` before the third step of the optimizer."""

    def __init__(self, action):
        self.action = action

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 2:
            self.action()


@pytest.mark.parametrize(
    ("settings", "meddling", "restores"),
    [
        ({}, None, 2),
        ({"optim": "sgd"}, None, 2),
        ({"weight_decay": 1e-9}, None, 5),
        ({"optim": "adafactor"}, None, 5),
        ({}, "gradients", 4),
        ({}, "last rows", 2),
        ({}, "share", 4),
    ],
)
def test_hard_frozen_weights_are_restored_only_if_they_may_have_moved(
    make_trainer, prepared, monkeypatch, settings, meddling, restores
):
    model, importance, rows = prepared
    before, callback = tiny.weights(model), FisherShutoffCallback(model, importance, mode="hard")
    calls, restore = [], pull_back.HeldWeights.restore
    monkeypatch.setattr(pull_back.HeldWeights, "restore", lambda held: calls.append(restore(held)))
    actions = {
        None: lambda: None,
        "gradients": lambda: [one.grad.add_(1) for one in model.parameters() if one.grad is not None],
        "last rows": lambda: model.get_input_embeddings().weight.grad[10:].add_(1),
        "share": lambda: callback.set_share(0.55),
    }
    callbacks = [Meddler(actions[meddling]), callback]
    make_trainer(model, rows, cls=Trainer, trainer_kwargs={"callbacks": callbacks}, max_steps=5, **settings).train()
    assert len(calls) == restores
    for name, mask in callback.masks.items():
        assert torch.equal(model.get_parameter(name)[mask], before[name][mask])


@pytest.mark.parametrize("sparse", [False, True])
def test_only_the_shut_off_gradients_of_a_large_table_are_zeroed(sparse):
    table, mask = torch.nn.Embedding(5000, 4, sparse=sparse), (torch.rand(5000, 4) < 0.5) & (torch.rand(5000, 1) < 0.1)
    assert pull_back.few_held_rows(mask) is not None
    table.weight.register_post_accumulate_grad_hook(zeroing_hook(mask, sparse))
    table(torch.arange(5000)).sum().backward()
    assert torch.equal(table.weight.grad.to_dense() == 0, mask)


def test_masks_come_before_clipping(make_trainer, prepared):
    model, importance, rows = prepared
    before, callback = tiny.weights(model), FisherShutoffCallback(model, importance, share=0.8, mode="hard")
    one_sgd_step(make_trainer, model, rows, callback, max_grad_norm=0.05)
    moved = torch.cat([(value - before[name]).flatten() for name, value in model.state_dict().items()])
    assert moved.norm().item() == pytest.approx(0.1 * 0.05, rel=1e-2)


@pytest.mark.parametrize("alpha", [0.2, 50.0])
def test_the_pull_back_follows_equations_8_and_18(make_trainer, prepared, alpha):
    model, importance, rows = prepared
    name = "bert.encoder.layer.0.output.dense"
    reference, batch, inputs = copy.deepcopy(model), batch_of(rows), []
    layer = reference.get_submodule(name)
    layer.register_forward_pre_hook(lambda _, values: inputs.append(values[0].detach()))
    reference(**batch).loss.backward()
    callback = FisherShutoffCallback(model, importance, mode="regularised", alpha=alpha)
    one_sgd_step(make_trainer, model, rows, callback, max_grad_norm=0)

    mask, patterns = callback.masks[f"{name}.weight"], inputs[0][batch["attention_mask"].bool()]
    total = sum(patterns[:, column].abs().sum().item() for _, column in mask.nonzero().tolist())
    beta = min(1.0, alpha * total / (len(patterns) * int(mask.sum())))
    assert not batch["attention_mask"].all()
    assert callback.betas[name].item() == pytest.approx(beta, rel=1e-4)
    stepped = layer.weight - 0.1 * layer.weight.grad
    expected = stepped - beta * mask * (stepped - layer.weight)
    torch.testing.assert_close(model.get_submodule(name).weight, expected, atol=1e-6, rtol=0)


def test_another_models_importance_is_refused(prepared):
    with pytest.raises(IncrementalError, match="fits no parameter"):
        FisherShutoffCallback(tiny.classifier(hidden_size=16), prepared[1])
