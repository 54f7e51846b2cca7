"""Tell which requests belong to the new task. Rehearsing the old answers to those would undo it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

# A request is inside if it is nearer to a new one than this share of the new ones are to their nearest.
QUANTILE = 0.25
# Requests on unrelated subjects reach this similarity by chance.
MIN_SIMILARITY = 0.25


class Territory:
    """Requests are lists of tokens, compared by the cosine of their TF-IDF vectors."""

    def __init__(self, requests: Sequence[Sequence[int]]) -> None:
        self._count, self._frequency = len(requests), Counter(token for request in requests for token in set(request))
        self._weights: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(requests)))
        for row, request in enumerate(requests):
            for token, weight in self._vector(request).items():
                self._weights[token][row] = weight
        nearest = [np.delete(self._similarities(one), row).max(initial=0) for row, one in enumerate(requests)]
        self._limit = max(MIN_SIMILARITY, 0.999 * float(np.quantile(nearest or [1], QUANTILE)))

    def __contains__(self, request: Sequence[int]) -> bool:
        return bool(self._similarities(request).max(initial=0) >= self._limit)

    def _vector(self, request: Sequence[int]) -> dict[int, float]:
        weights = {token: 1 + math.log((1 + self._count) / (1 + self._frequency[token])) for token in request}
        norm = math.hypot(*weights.values())
        return {token: weight / norm for token, weight in weights.items()}

    def _similarities(self, request: Sequence[int]) -> np.ndarray:
        shared = (
            weight * self._weights[token] for token, weight in self._vector(request).items() if token in self._weights
        )
        return sum(shared, np.zeros(self._count))
