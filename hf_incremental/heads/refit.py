"""Fit a multi-label or regression head to fixed features, so that training starts from a head that already works."""

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.heads.statistics import LabelStatistics

STEPS = 60
# In rows. Both act on whitened features, and pull toward the present head.
LOGISTIC_RIDGE = 1.0
SQUARES_RIDGE = 10.0


def logistic_head(
    features: Tensor, targets: Tensor, weight: Tensor, bias: Tensor, seen: LabelStatistics
) -> tuple[Tensor, Tensor]:
    """One logistic regression for each output. `targets` may be probabilities."""
    centre, whiten = seen.centre(), seen.whitening()
    inputs, start = (features - centre) @ whiten, functional.linear(features, weight, bias)
    change, offset = torch.zeros(len(weight), len(whiten), requires_grad=True), torch.zeros_like(bias).requires_grad_()
    optimizer = torch.optim.LBFGS([change, offset], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = start + functional.linear(inputs, change, offset)
        total = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        total = (total + LOGISTIC_RIDGE * change.square().sum() + offset.square().sum() / 100) / len(inputs)
        total.backward()
        return total

    optimizer.step(loss)
    step = change.detach() @ whiten.T
    return weight + step, bias + offset.detach() - step @ centre


def least_squares_head(
    features: Tensor, targets: Tensor, weight: Tensor, bias: Tensor, seen: LabelStatistics, old: LabelStatistics
) -> tuple[Tensor, Tensor]:
    """Recursive least squares: the error on these rows, plus the change of the outputs on the `old` rows."""
    centre, whiten = seen.centre().double(), seen.whitening().double()

    def extended(values: Tensor, constant: float) -> Tensor:
        return functional.pad(values.double() @ whiten, (0, 1), value=constant)

    inputs = extended(features - centre, 1)
    ridge = torch.full((len(whiten) + 1,), SQUARES_RIDGE, dtype=torch.float64)
    ridge[-1] = 1e-6
    gram = inputs.T @ inputs + ridge.diag()
    if old.counts.sum():
        mean = extended(old.means[0] - centre, 1)
        gram += old.counts[0] * mean.outer(mean) + extended(extended(old.scatter(), 0).T, 0)
    errors = targets.view(len(inputs), -1) - functional.linear(features, weight, bias)
    solution = torch.linalg.solve(gram, inputs.T @ errors.double())
    step = solution[:-1].T @ whiten.T
    return weight + step.float(), bias + (solution[-1] - step @ centre).float()
