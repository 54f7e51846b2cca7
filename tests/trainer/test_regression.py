"""A regression learns alike at any scale, and its head does not fit noise."""

import pytest
import torch

from hf_incremental.strategies.alignment.refit import RIDGES, WeightedFeatures, least_squares_head
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from tests import tiny
from tests.tiny import FIRST
from tests.trainer.test_task_types import scored


def test_the_ridge_is_the_one_that_predicts_left_out_rows_best():
    features = torch.randn(40, 30)
    targets = features[:, :1] * torch.tensor([3.0, 0.3]) + torch.randn(40, 2)
    seen = LabelStatistics.empty(30).add(features, torch.zeros(40, dtype=torch.long))
    inputs, values = (features @ seen.whitening()).double(), targets.double()

    def fitted(kept, ridge):
        x, y = inputs[kept] - inputs[kept].mean(0), values[kept]
        weight = torch.linalg.solve(x.T @ x + ridge * torch.eye(30), x.T @ y)
        return (inputs - inputs[kept].mean(0)) @ weight + y.mean(0)

    others = ~torch.eye(40, dtype=torch.bool)
    errors = [sum((fitted(others[at], ridge) - values)[at].square() for at in range(40)) for ridge in RIDGES]
    best = torch.stack(errors).argmin(0)
    expected = torch.stack([fitted(slice(None), RIDGES[best[at]])[:, at] for at in range(2)], 1)
    rows = WeightedFeatures(features, targets, torch.ones(40), torch.ones(40, 2))
    weight, bias = least_squares_head(rows, torch.zeros(2, 30), torch.zeros(2), seen)
    assert best[0] < best[1]
    torch.testing.assert_close(features @ weight.T + bias, expected.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "scale", "offset", "bf16"),
    [("bert", 1e-4, 0, False), ("bert", 1e5, 1e6, False), ("bert", 1, 2000, True), ("gpt2", 1e3, 0, False)],
)
def test_any_scale_of_the_targets(make_trainer, kind, scale, offset, bf16):
    model, test = tiny.classifier(kind, num_labels=1), scored(FIRST, 1)
    rows = scored(FIRST).map(lambda row: {"label": row["label"] * scale + offset})
    make_trainer(model, rows, num_train_epochs=5, bf16=bf16).train()
    errors = (tiny.logits(model, test)[:, 0] - offset) / scale - torch.tensor(test["label"][:])
    assert errors.square().mean() < 0.1
