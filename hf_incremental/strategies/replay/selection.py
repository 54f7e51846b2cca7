"""What a selection rule is given, and what all rules share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral

import torch
from torch import Tensor

from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, check_range


@dataclass(frozen=True)
class Candidates:
    """Rows that may be stored."""

    features: Tensor
    errors: Tensor
    """From 0 to 1. For a classifier, one minus the probability that it gives the row's label."""
    labels: Tensor
    """The id of each row's group: its label, or its task where there are no labels."""
    weights: Tensor
    """How many rows each stands for: 1 for a new row, and more for one that was stored."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: Tensor) -> Candidates:
        return Candidates(*(getattr(self, field.name)[positions] for field in fields(self)))

    def by_label(self) -> tuple[Tensor, ...]:
        """The positions of each label's rows."""
        return self.labels.argsort(stable=True).split(self.labels.unique(return_counts=True)[1].tolist())


class Selection(ABC):
    """A rule that keeps at most `per_label` rows of each label."""

    def __init__(self, per_label: int = DEFAULT_REPLAY_PER_LABEL, seed: int = 0) -> None:
        check_range("per_label", per_label, Integral, 1)
        self.per_label = per_label
        self.seed = seed

    @property
    def appends(self) -> bool:
        """Whether each task adds rows and none are ever dropped, as in the paper, so that `per_label` is unused."""
        return False

    def select(self, candidates: Candidates, taken: Mapping[int, int] | None = None) -> Tensor:
        """The positions of the rows to keep. `taken` counts the places of each label that other rows fill."""
        kept = []
        for group in candidates.by_label():
            count = self.places(len(group)) - (taken or {}).get(int(candidates.labels[group[0]]), 0)
            kept.append(group if len(group) <= count else group[self.choose(candidates[group], count)])
        return torch.cat(kept)

    def places(self, rows: int) -> int:
        return self.per_label

    @abstractmethod
    def choose(self, candidates: Candidates, count: int) -> Tensor:
        """The positions of `count` different rows among those of one label, which are more than `count`."""


class RandomRows(Selection):
    """The baseline: every row that a label has had is equally likely to be kept."""

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed + int(candidates.labels[0]))
        return torch.multinomial(candidates.weights, count, generator=generator)
