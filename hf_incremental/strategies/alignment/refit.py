"""Fit a multi-label or regression head to fixed features."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.context import HeadLoss

STEPS = 60
DRAWS = 1024
# In rows. They act on whitened features, and pull toward the present head.
LOGISTIC_RIDGE = 1.0
RIDGES = torch.logspace(0, 6, 13, dtype=torch.float64)
DESCENT_STEPS, DESCENT_ROWS, DESCENT_RATE = 200, 512, 0.05


@dataclass(frozen=True)
class WeightedFeatures:
    features: Tensor
    targets: Tensor
    weights: Tensor
    """How many rows each stands for."""
    target_weights: Tensor
    """How much each target counts."""

    def __add__(self, other: WeightedFeatures) -> WeightedFeatures:
        return WeightedFeatures(
            *(torch.cat(pair) for pair in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def drawn_features(statistics: LabelStatistics, seed: int) -> Tensor:
    """Features like those of one group, in opposite pairs, so that their mean is exact."""
    variances, axes = torch.linalg.eigh(statistics.scatter() / statistics.counts[0])
    noise = torch.randn(DRAWS, len(axes), generator=torch.Generator().manual_seed(seed))
    offsets = noise @ axes * variances.clamp(min=0).sqrt() @ axes.T
    return statistics.means[0] + torch.cat([offsets, -offsets])


def logistic_head(rows: WeightedFeatures, weight: Tensor, bias: Tensor, seen: LabelStatistics) -> tuple[Tensor, Tensor]:
    """One logistic regression for each output. Targets may be probabilities."""
    centre, whiten = seen.centre(), seen.whitening()
    inputs, start = (rows.features - centre) @ whiten, functional.linear(rows.features, weight, bias)
    change, offset = torch.zeros(len(weight), len(whiten), requires_grad=True), torch.zeros_like(bias).requires_grad_()
    optimizer = torch.optim.LBFGS([change, offset], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = start + functional.linear(inputs, change, offset)
        total = functional.binary_cross_entropy_with_logits(
            logits, rows.targets, rows.weights[:, None] * rows.target_weights, reduction="sum"
        )
        total = (total + LOGISTIC_RIDGE * change.square().sum() + offset.square().sum() / 100) / rows.weights.sum()
        total.backward()
        return total

    optimizer.step(loss)
    step = change.detach() @ whiten.T
    return weight + step, bias + offset.detach() - step @ centre


def least_squares_head(
    rows: WeightedFeatures, weight: Tensor, bias: Tensor, seen: LabelStatistics
) -> tuple[Tensor, Tensor]:
    """Ridge regression with a free bias, at the ridge with the least leave-one-out error of each output."""
    whiten, weights = seen.whitening().double(), rows.weights[:, None].double()
    errors = (rows.targets - functional.linear(rows.features, weight, bias)).double()
    centre, offset = ((weights * values).sum(0) / weights.sum() for values in (rows.features, errors))
    inputs, errors = weights.sqrt() * (rows.features - centre) @ whiten, weights.sqrt() * (errors - offset)
    variances, axes = torch.linalg.eigh(inputs.T @ inputs)
    inputs, gains = inputs @ axes, 1 / (variances.clamp(min=0) + RIDGES[:, None])
    freedom, cross = 1 - weights / (weights.sum() + 1) - inputs.square() @ gains.T, inputs.T @ errors
    left_out = [
        ((errors - inputs @ (gain[:, None] * cross)) / free[:, None]).square().sum(0)
        for gain, free in zip(gains, freedom.T, strict=True)
    ]
    step = (whiten @ axes @ (gains[torch.stack(left_out).argmin(0)].T * cross)).T
    return weight + step.float(), bias + (offset - step @ centre).float()


def descended_head(
    rows: WeightedFeatures, positions: Tensor, weight: Tensor, bias: Tensor, seen: LabelStatistics, loss: HeadLoss
) -> tuple[Tensor, Tensor]:
    """Go on from a fitted head, under the user's own loss."""
    centre, whiten, generator = seen.centre(), seen.whitening(), torch.Generator().manual_seed(0)
    inputs, start = (rows.features - centre) @ whiten, functional.linear(rows.features, weight, bias)
    change, offset = torch.zeros(len(weight), len(whiten)), torch.zeros_like(bias)
    # Steps have the unit of the outputs. Those of the weights add up over all features.
    rate, width = DESCENT_RATE * float(start.std(0, correction=0).mean()), len(whiten)
    optimizer = torch.optim.Adam([{"params": [change], "lr": rate / width**0.5}, {"params": [offset], "lr": rate}])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, DESCENT_STEPS)
    for _ in range(DESCENT_STEPS):
        some = rows.weights.multinomial(DESCENT_ROWS, True, generator=generator)
        errors = loss(
            start[some] + functional.linear(inputs[some], change, offset), rows.targets[some], positions[some]
        )
        errors = errors * rows.target_weights[some]
        change.grad, offset.grad = errors.T @ inputs[some], errors.sum(0)
        optimizer.step()
        # The fewer examples there are for each feature, the more of the change is chance.
        change /= 1 + DESCENT_RATE * width / len(inputs)
        schedule.step()
    step = change @ whiten.T
    return weight + step, bias + offset - step @ centre
