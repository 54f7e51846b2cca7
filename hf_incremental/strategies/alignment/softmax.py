"""Fit the head to all labels at once, on features drawn from their statistics."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_incremental.backend.products import linear
from hf_incremental.head import silenced
from hf_incremental.strategies.alignment.statistics import LabelStatistics, oriented

STEPS = 200
ROWS_PER_STEP = 512
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.02
# A label with this many rows has half of its spread from its own directions, and half from other labels'.
TRUSTED_ROWS = 10
# Among axes of equal variance, this decides and not the rounding errors.
TIE_BREAK = 0.02
BIAS_STEPS = 20
# A label with a handful of rows has only begun to be collected. With so many, half of its rarity counts against it.
COLLECTED_ROWS = 30
LEAST_SHARE = 0.4
Gradient = Callable[[Tensor, Tensor], Tensor]
"""Of a loss in the logits, from those and the labels' ids. Its scale does not matter."""


def aligned_head(
    statistics: LabelStatistics, seed: int, has_bias: bool = True, steps: int = STEPS, gradient: Gradient | None = None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax regression over the labels' Gaussians.

    Unlike a linear discriminant, it sees in which directions each label spreads, and that decides between close
    labels. A label without rows gets a logit that cannot win. A `gradient` takes the cross-entropy's place.
    """
    learned = statistics.counts > 0
    counts, centre = statistics.counts[learned], statistics.centre()
    whiten, prior = statistics.whitening(), (counts / counts.mean()).log()
    errors_of, liked = _own_errors(gradient, learned) if gradient else (_cross_entropy_errors, torch.zeros_like(prior))
    # Along these axes the pooled residual is diagonal, so drawing from it needs no matrix product.
    residual = whiten.T @ statistics.residual @ whiten / counts.sum()
    axes = oriented(torch.linalg.eigh(residual + torch.linspace(0, TIE_BREAK, len(residual)).diag())[1].T).T
    variances, basis = (axes * (residual @ axes)).sum(0), whiten @ axes
    directions = linear(statistics.directions[learned], basis.T).div_(counts.sqrt()[:, None, None])
    spread = variances.sum() + counts @ directions.square().sum((1, 2)) / counts.sum()
    fitted, offset = _fit_softmax(
        _shrunk((statistics.means[learned] - centre) @ basis, counts, spread),
        directions,
        variances.clamp(min=0).sqrt(),
        counts,
        steps,
        torch.Generator().manual_seed(seed),
        lambda logits, labels: errors_of(logits + liked, labels),
    )
    weight = torch.zeros_like(statistics.means)
    bias = torch.zeros_like(statistics.counts)
    weight[learned] = fitted @ basis.T
    # Half of the log prior: frequent labels get the benefit of the doubt, and rare ones are not drowned. A loss that
    # evens the labels out by itself expects the whole of it.
    centred, trusted = prior - prior.mean(), prior.where(prior > 0, prior * counts / (counts + COLLECTED_ROWS))
    balance = (-(liked @ centred) / centred.square().sum().clamp(min=1e-6)).clamp(0, 1)
    bias[learned] = offset + liked - weight[learned] @ centre + torch.lerp(trusted / 2, prior, balance)
    weight, bias = silenced(weight, bias, learned)
    return (weight, bias) if has_bias else folded(weight, bias, statistics)


def _shrunk(means: Tensor, counts: Tensor, spread: Tensor) -> Tensor:
    """The mean of a few rows lies further from all others than their label's does, by its own noise. Unseen rows of a
    rare label would then fall short of it, so it is drawn back as James and Stein do. Equal counts change nothing."""
    middle = counts @ means / counts.sum()
    noise = spread * (1 / counts - 1 / counts.mean()).clamp(min=0)
    shares = (1 - noise / (means - middle).square().sum(1).clamp(min=1e-12)).clamp(min=LEAST_SHARE)
    return middle + shares[:, None] * (means - middle)


def _fit_softmax(
    means: Tensor,
    directions: Tensor,
    noise: Tensor,
    counts: Tensor,
    steps: int,
    generator: torch.Generator,
    errors_of: Gradient,
) -> tuple[Tensor, Tensor]:
    labels, rank, width = directions.shape
    targets = _drawn_labels(labels)
    draws = len(targets) // labels
    own_share = counts / (counts + TRUSTED_ROWS)
    # The fewer rows a label has for each feature, the more of its Gaussian is chance. One large label must not
    # hide a small one, so the mean is geometric.
    decay = WEIGHT_DECAY * float(width / counts.log().mean().exp()) ** 0.5 / labels
    # Start from a soft nearest-mean classifier.
    scale = 1 / max(20.0, float(means.square().sum(1).mean()) / 10)
    weight, bias = scale * means, -scale / 2 * means.square().sum(1)
    optimizer = torch.optim.Adam([weight, bias], fused=True)
    # Drawing takes longer than the rest of a step, so each step reads these from another place on.
    size = labels * draws * width
    pool = torch.randn(2 * size, generator=generator)
    for step in range(steps):
        borrowed = torch.multinomial(counts, labels, replacement=True, generator=generator)
        source = torch.where(torch.rand(labels, generator=generator) < own_share, torch.arange(labels), borrowed)
        spread = (torch.randn(labels, draws, rank, generator=generator) @ directions)[source]
        start = int(torch.randint(size, (), generator=generator))
        features = spread.add_(means[:, None]).addcmul_(pool[start : start + size].view_as(spread), noise).flatten(0, 1)
        errors = errors_of(linear(features, weight, bias), targets)
        weight.grad = linear(errors.T, features.T).div_(len(errors)).add_(weight, alpha=2 * decay)
        bias.grad = errors.mean(0)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        optimizer.step()
    return weight, bias


def _cross_entropy_errors(logits: Tensor, labels: Tensor) -> Tensor:
    errors = logits.softmax(1)
    errors[torch.arange(len(errors)), labels] -= 1
    return errors


def _own_errors(gradient: Gradient, learned: Tensor) -> tuple[Gradient, Tensor]:
    """`gradient` over the `learned` outputs at the cross-entropy's scale, and the logits that its loss likes best
    where each label has one example and nothing tells them apart."""
    ids, each = learned.nonzero()[:, 0], torch.arange(int(learned.sum()))

    def raw(logits: Tensor, labels: Tensor) -> Tensor:
        whole = (logits.mean(1, keepdim=True) - 20).repeat(1, len(learned)).index_copy_(1, ids, logits)
        return gradient(whole, ids[labels])[:, ids]

    liked = torch.zeros(len(each))
    for _ in range(BIAS_STEPS):
        found = raw(liked.expand(len(each), -1), each)
        pull, push = -found.diagonal(), found.sum(0) - found.diagonal()
        liked = liked + (pull.clamp(min=1e-12) / push.clamp(min=1e-12)).log().clamp(-4, 4) / 2
    labels = _drawn_labels(len(each))
    even = torch.zeros(len(labels), len(each))
    scale = _cross_entropy_errors(even, labels).abs().sum() / raw(even + liked, labels).abs().sum().clamp(min=1e-30)
    return lambda logits, labels: raw(logits, labels) * scale, liked - liked.mean()


def _drawn_labels(count: int) -> Tensor:
    return torch.arange(count).repeat_interleave(max(1, ROWS_PER_STEP // count))


def folded(weight: Tensor, bias: Tensor, statistics: LabelStatistics) -> tuple[Tensor, Tensor]:
    """For a head without a bias, as decoders have. The u for which u·z is closest to 1 on all rows stands in for it."""
    centre = statistics.centre().double()
    direction = torch.linalg.solve((statistics.within() + statistics.between()).double(), centre)
    return weight + bias[:, None] * (direction / (direction @ centre)).float(), torch.zeros_like(bias)
