"""Fractional Data Retention: keep the rows nearest to cluster centres."""

import math
import warnings
from numbers import Real

import torch
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, check_range
from hf_incremental.replay.selection import Candidates, Selection


def nearest_to_centres(candidates: Candidates, count: int, seed: int) -> Tensor:
    """A different row for each of `count` k-means centres."""
    with warnings.catch_warnings():
        # Rows with equal features give fewer clusters than places, and the assignment still fills every place.
        warnings.simplefilter("ignore", ConvergenceWarning)
        means = KMeans(count, n_init=1, random_state=seed)
        means.fit(candidates.features.numpy(), sample_weight=candidates.weights.numpy())
    distances = torch.cdist(torch.from_numpy(means.cluster_centers_).double(), candidates.features.double())
    # Both rows of a cluster of two are equally near. The earlier wins, whatever the rounding errors.
    return torch.from_numpy(linear_sum_assignment(distances * torch.linspace(1, 1.001, len(candidates)))[1])


class FractionalDataRetention(Selection):
    """Keeps `per_label` rows of each label or, as published, adds `fraction` of each task's rows of each label."""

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
        return nearest_to_centres(candidates, count, self.seed)
