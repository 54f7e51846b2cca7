"""From summed statistics to the least-squares output layer, with its ridge and depth."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from hf_incremental.ssfn.evidence import LeastSquares
from hf_incremental.ssfn.statistics import Statistics

# The label with the highest score is right more often under less ridge than the squared error asks for.
CLASSIFICATION_RIDGE_SHARE = 0.3
# That smaller ridge makes the evidence harsh on deep networks, so they win near ties.
_DEPTH_TOLERANCE = 1.02
# Under one ridge for all, a baseline drowns among a thousand weak inputs. At this scale the head starts from it, and
# leaves it only as far as the rows give reason.
_BASELINE_SCALE = 100


@dataclass(frozen=True)
class Solution:
    """Least-squares scores, ``nodes @ weight.T + bias``, with a row for each label of the statistics.

    Attributes:
        variance: Each target's sum of squares about its mean.
        held_out: The part of ``variance`` that is expected to stay unexplained on unseen rows.
        costs: The regularised training cost at each depth, chosen or not.
    """

    weight: Tensor
    bias: Tensor
    variance: Tensor
    held_out: Tensor
    ridge: float
    depth: int
    costs: list[float]

    def only(self, labels: Tensor) -> Solution:
        parts = {name: getattr(self, name)[labels] for name in ("weight", "bias", "variance", "held_out")}
        return replace(self, **parts)


def solve(
    statistics: Statistics,
    ends: list[int],
    *,
    regression: bool,
    ridge: float | None,
    depth: int | None,
    baseline_input: bool = False,
) -> Solution:
    """Fit the output layer to the nodes of layers 0 to ``depth``, which end at ``ends``. ``None`` asks for a choice."""
    sums, squares = statistics.moments.T
    variance = (squares - sums.square() / statistics.rows).clamp_min(0)
    # Regression outputs have units of their own, and the largest must not choose the ridge for all.
    unit = variance.sqrt().where(variance > 0, 1) if regression else torch.ones_like(variance)
    scale = _node_scales(statistics, ends)
    if baseline_input:
        scale[ends[0] - 1] *= _BASELINE_SCALE
    problem = LeastSquares(
        gram=statistics.scatter,
        scale=scale.to(statistics.scatter.like),
        cross=(statistics.cross - sums[:, None] * statistics.mean).T * scale[:, None] / unit,
        energy=variance / unit.square(),
        rows=statistics.rows - 1,
    )
    if ridge is None:
        # Two layers choose nearly the ridge that all would, at a small part of the cost.
        ridge = problem.leading(ends[0 if depth == 0 else 1]).best_ridge()
        ridge *= 1 if regression else CLASSIFICATION_RIDGE_SHARE
    fit = problem.fit(ridge)
    if depth is None:
        errors = [float(fit.held_out_cost(end).sum()) for end in ends]
        depth = max(layer for layer, error in enumerate(errors) if error <= _DEPTH_TOLERANCE * min(errors))
    nodes = ends[depth]
    weight = fit.output(nodes) * scale[:nodes] * unit[:, None]
    return Solution(
        weight=weight,
        bias=sums / statistics.rows - weight @ statistics.mean[:nodes],
        variance=variance,
        held_out=fit.held_out_cost(nodes) * unit.square(),
        ridge=fit.ridge,
        depth=depth,
        costs=[float(fit.cost(end).sum()) for end in ends],
    )


def explains_removal(remaining: Statistics, before: Statistics, ends: list[int]) -> bool:
    """Whether ``remaining`` can be the statistics of real rows.

    Subtracting rows that were never added tends to leave a direction of negative variance.
    """
    scale = _node_scales(before, ends).to(remaining.scatter.like)
    # Rows encoded again, in half precision or on another device, differ a little from those that were added.
    slack = 0.02 * len(ends) * max(before.rows - remaining.rows, 1) ** 0.5
    return remaining.scatter.cholesky(scale, slack) is not None


def _node_scales(statistics: Statistics, ends: list[int]) -> Tensor:
    """Factors that give each layer a total variance of one, so that a ridge means the same at any scale.

    The inputs may differ in units, and are scaled one by one. The nodes of a random layer share a factor, since
    one that rarely fires should not be magnified.
    """
    variance = statistics.scatter.diagonal().double() / statistics.rows
    precision = torch.finfo(statistics.scatter.like.dtype)
    rounding = (100 * precision.eps * statistics.mean).square() + precision.tiny / precision.eps
    varying = variance > rounding
    layers = [variance[: ends[0]] * varying[: ends[0]].sum()]
    layers += [variance[start:stop].sum().expand(stop - start) for start, stop in pairwise(ends)]
    return torch.cat(layers).rsqrt().where(varying, 0)
