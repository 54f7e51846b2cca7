"""Fractional Data Retention: keep the rows nearest to cluster centres."""

import math
from numbers import Real

import torch
from torch import Tensor

from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, check_range
from hf_incremental.strategies.replay.clusters import nearest_to_centres
from hf_incremental.strategies.replay.selection import Candidates, Selection


def core_points(candidates: Candidates, count: int, seed: int) -> Tensor:
    """A different row for each of `count` k-means centres."""
    return nearest_to_centres(candidates.features, candidates.weights, count, torch.Generator().manual_seed(seed))


class FractionalDataRetention(Selection):
    """Keeps the example nearest to each k-means centre of a label's features.

    Args:
        per_label: How many examples of each label are kept.
        fraction: As published: add this share of each task's examples of each label, with no budget.
        seed: For k-means.

    Example:
        >>> buffer = ReplayBuffer(FractionalDataRetention(per_label=10))
    """

    def __init__(self, per_label: int = DEFAULT_REPLAY_PER_LABEL, fraction: float | None = None, seed: int = 0) -> None:
        super().__init__(per_label, seed)
        if fraction is not None:
            check_range("fraction", fraction, Real, 0, 1)
        self.fraction = fraction

    @property
    def appends(self) -> bool:
        return self.fraction is not None

    def places(self, rows: int) -> int:
        return self.per_label if self.fraction is None else max(1, math.floor(self.fraction * rows + 0.5))

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        return core_points(candidates, count, self.seed)
