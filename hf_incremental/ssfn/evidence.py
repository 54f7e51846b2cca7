"""Ridge regression from sums alone, with an estimate of its error on unseen rows.

No rows are kept to validate on, so the ridge and the depth are chosen by the marginal likelihood (the evidence) of the
linear model. One Cholesky factor gives it for every leading block of nodes, and so for every depth.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from hf_incremental.ssfn.triangle import Triangle

# Powers of ten, for features of unit length.
_FIRST_EXPONENT, _STEP, _LARGEST_EXPONENT = -0.5, 0.5, 6.0
_SUMMED_NODES = 128


@dataclass(frozen=True)
class LeastSquares:
    """The normal equations ``Y Yᵀ`` and ``Y Tᵀ``, with ``Σ t²`` for each output.

    ``Y Yᵀ`` is ``gram`` with its rows and columns multiplied by ``scale``, which spares a copy of it.
    """

    gram: Triangle
    scale: Tensor
    cross: Tensor
    energy: Tensor
    rows: float

    @classmethod
    def of(cls, nodes: Tensor, targets: Tensor) -> LeastSquares:
        gram, scale = Triangle.of(nodes.T @ nodes), nodes.new_ones(nodes.shape[1])
        return cls(gram, scale, nodes.T @ targets, targets.square().sum(0), len(targets))

    def leading(self, nodes: int) -> LeastSquares:
        """The same problem on the first ``nodes`` nodes."""
        return LeastSquares(self.gram.leading(nodes), self.scale[:nodes], self.cross[:nodes], self.energy, self.rows)

    def factor(self, ridge: float) -> RidgeFit | None:
        """Factor ``Y Yᵀ + η I``; ``None`` if ``ridge`` is too small to outweigh the rounding in ``gram``."""
        lower = self.gram.cholesky(self.scale, ridge)
        return None if lower is None else RidgeFit(self, ridge, lower, lower.solve(self.cross))

    def fit(self, ridge: float) -> RidgeFit:
        """Factor with ``ridge``, or with the least multiple of it that rounding allows."""
        while (fit := self.factor(ridge)) is None:
            ridge *= 4
            if math.isinf(ridge):
                raise FloatingPointError("The summed features are not finite.")
        return fit

    def best_ridge(self) -> float:
        """The ridge with the least held-out error: a walk downhill on a grid, then the vertex of a parabola."""

        @cache
        def error(exponent: float) -> float:
            fit = self.factor(10**exponent)
            return math.inf if fit is None else float(fit.held_out_cost(len(self.gram)).sum())

        if not self.energy.any():
            return 10**_FIRST_EXPONENT
        # Below this, rounding would show in the scores, and with it the order of the rows.
        rounding = torch.finfo(self.scale.dtype).eps
        smallest = math.log10(max(10 * rounding * self.rows, 100 * rounding**0.5))
        best = max(_FIRST_EXPONENT, math.ceil(smallest))
        for step in (_STEP, -_STEP):
            while smallest <= best + step <= _LARGEST_EXPONENT and error(best + step) <= error(best):
                best += step
        below, here, above = error(best - _STEP), error(best), error(best + _STEP)
        if here < min(below, above) and math.isfinite(below):
            best += _STEP * (below - above) / (2 * (below - 2 * here + above))
        return 10**best


@dataclass(frozen=True)
class RidgeFit:
    """The ridge solutions of ``problem`` on any number of its leading nodes."""

    problem: LeastSquares
    ridge: float
    lower: Triangle
    whitened: Tensor

    def output(self, nodes: int) -> Tensor:
        """Equation 7, from the sums: ``O = T Yᵀ (Y Yᵀ + η I)⁻¹``."""
        return self.lower.leading(nodes).solve_transposed(self.whitened[:nodes]).T

    def cost(self, nodes: int) -> Tensor:
        """``‖T − O Y‖² + η ‖O‖²`` for each output. Each further node subtracts a square, so it never rises."""
        # In parts, since with thousands of labels a whole copy in double precision takes longer than the sum.
        explained = sum(part.double().square().sum(0) for part in self.whitened[:nodes].split(_SUMMED_NODES))
        return (self.problem.energy - explained).maximum(self.problem.energy * torch.finfo(self.whitened.dtype).eps)

    def held_out_cost(self, nodes: int) -> Tensor:
        """The squared error of predicting each row from the rows before it, as the evidence estimates it.

        Its logarithm is the negative log evidence, up to constants, at the most likely noise level.
        """
        log_determinant = (self.lower.diagonal()[:nodes].double().square() / self.ridge).log().sum()
        return self.cost(nodes) * (log_determinant / max(self.problem.rows, 1)).exp()
