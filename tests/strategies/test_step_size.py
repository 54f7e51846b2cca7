"""The paper's step size, with a stock `Trainer`."""

import copy

import pytest
import torch
from torch import nn
from transformers import Trainer

from hf_incremental import IncrementalError, StepSizeCallback
from tests import tiny


class Regression(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean() / 2}


def rows(count):
    return [{"x": torch.randn(3), "labels": torch.randn(())} for _ in range(count)]


@pytest.fixture
def train(make_trainer):
    def run(model, data, callback, optimizer=None, **args):
        options = {"callbacks": [callback], "processing_class": None, "optimizers": (optimizer, None)}
        args = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1} | args
        make_trainer(model, data, cls=Trainer, trainer_kwargs=options, **args).train()

    return run


def slow_step(model, data, factor):
    """w ← w − ηg, where g is summed over the patterns one by one."""
    layers = [layer for layer in model.layers if isinstance(layer, nn.Linear)]
    norms = dict.fromkeys(layers, 0.0)
    model.zero_grad()
    for row in data:
        values = row["x"]
        for layer in model.layers:
            if layer in norms:
                norms[layer] += sum(value**2 for value in values.tolist()) + (layer.bias is not None)
            values = layer(values)
        ((values[0] - row["labels"]) ** 2 / 2).backward()
    for layer in layers:
        for parameter in layer.parameters():
            parameter.data -= factor * parameter.grad / norms[layer]


@pytest.mark.parametrize(("accumulation", "factor"), [(1, 1.0), (4, 0.5)])
def test_steps_follow_equation_18_whatever_the_learning_rate(train, accumulation, factor):
    model = Regression(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 1))
    reference, data = copy.deepcopy(model), rows(12)
    batches = {"per_device_train_batch_size": 12 // accumulation, "gradient_accumulation_steps": accumulation}
    train(model, data, StepSizeCallback(factor), max_steps=3, warmup_steps=1, **batches)
    for _ in range(3):
        slow_step(reference, data, factor)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_one_step_of_one_layer_fits_one_pattern(train):
    model, (row,) = Regression(nn.Linear(3, 1)), rows(1)
    train(model, [row], StepSizeCallback())
    assert model.layers(row["x"]).item() == pytest.approx(row["labels"].item(), abs=1e-6)


def test_a_layer_whose_inputs_are_zero_stays_as_it_is(train):
    model = Regression(nn.Linear(3, 1, bias=False))
    before = tiny.weights(model)
    train(model, [{"x": torch.zeros(3), "labels": torch.ones(())}], StepSizeCallback())
    assert tiny.same_weights(before, tiny.weights(model))


def test_only_plain_descent_is_accepted(train):
    model = Regression(nn.Linear(3, 1))
    with pytest.raises(IncrementalError, match="optimizer is AdamW"):
        train(model, rows(2), StepSizeCallback(), optim="adamw_torch")
    with pytest.raises(IncrementalError, match="momentum or weight decay"):
        train(model, rows(2), StepSizeCallback(), weight_decay=0.1)
    with pytest.raises(IncrementalError, match="momentum or weight decay"):
        train(model, rows(2), StepSizeCallback(), torch.optim.SGD(model.parameters(), momentum=0.9))
    with pytest.raises(IncrementalError, match="`factor` must be"):
        StepSizeCallback(-1)


def test_other_layers_must_be_frozen(train):
    model, callback = Regression(nn.LayerNorm(3), nn.Linear(3, 1)), StepSizeCallback()
    with pytest.raises(IncrementalError, match="trainable LayerNorm"):
        train(model, rows(2), callback)
    model.layers[0].requires_grad_(False)
    train(model, rows(2), callback)
    assert list(callback.sizes) == ["layers.1"]
