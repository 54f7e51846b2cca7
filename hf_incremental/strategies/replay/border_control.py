"""Border Control: keep the rows with the largest errors, and the rows farthest from them."""

from collections.abc import Mapping
from numbers import Integral

import torch
from torch import Tensor

from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, check_range
from hf_incremental.strategies.replay.selection import Candidates, Selection


def border_points(candidates: Candidates, errors: int, farthest: int) -> Tensor:
    """The rows with the `errors` largest errors, then the farthest row not yet taken for the first `farthest`."""
    taken = candidates.errors.argsort(descending=True, stable=True)[:errors].tolist()
    for distances in torch.cdist(candidates.features[taken[:farthest]], candidates.features):
        if len(taken) < len(candidates):
            distances[taken] = -1
            taken.append(int(distances.argmax()))
    return torch.tensor(taken, dtype=torch.long)


class BorderControl(Selection):
    """Keeps the examples with the largest errors, and the one farthest from each.

    Args:
        per_label: How many examples of each label are kept.
        top_k: As published: add so many pairs from all of each task's examples, with no budget.

    Example:
        >>> buffer = ReplayBuffer(BorderControl(top_k=10))
    """

    def __init__(self, per_label: int = DEFAULT_REPLAY_PER_LABEL, top_k: int | None = None) -> None:
        super().__init__(per_label)
        if top_k is not None:
            check_range("top_k", top_k, Integral, 1)
        self.top_k = top_k

    @property
    def appends(self) -> bool:
        return self.top_k is not None

    def select(self, candidates: Candidates, taken: Mapping[int, int] | None = None) -> Tensor:
        if self.top_k is None:
            return super().select(candidates, taken)
        return border_points(candidates, self.top_k, self.top_k)

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        return border_points(candidates, count - count // 2, count // 2)
