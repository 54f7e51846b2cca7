"""Multi-label rows that were tagged for only some labels. The others are unknown for them, and may well apply."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hf_incremental.ssfn.solution import Solution, solve
from hf_incremental.ssfn.statistics import Statistics

# What a row counts as an example of absence where the label may apply. Not 0, since a file may hold no other.
UNKNOWN_WEIGHT = 0.03
# If unknown rows count as absent, a label's examples lose some of their score. As a multiple of those rows' share, that
# is about 0.8 where the label hides among them, and 0.2 where they are about other things.
HIDDEN_LOSS = 0.48
# Fewer unknown rows than this share do little harm, and too little to measure.
MIN_UNKNOWN_SHARE = 0.1
# Fewer rows hide too little to be worth a matrix of their own.
MIN_ROWS = 32
PREFIX = "group."


def hidden_labels(whole: Statistics, unknown: Statistics) -> tuple[Tensor, Statistics, Solution]:
    """Which labels seem to apply to some of the `unknown` rows among the `whole`, and the linear fit that allows for
    that, with its statistics."""
    lenient, ends = whole.plus(unknown, UNKNOWN_WEIGHT - 1), [len(whole.total)] * 2
    fits = [solve(one, ends, regression=False, ridge=None, depth=0) for one in (whole, lenient)]
    strict, kept = ((whole.cross * fit.weight).sum(1) + whole.moments[:, 0] * fit.bias for fit in fits)
    # One label's loss is noisy, and labels that were tagged together tend to be alike in this.
    loss = 1 - (strict / kept + strict.sum() / kept.sum()) / 2
    # Weak features lose score too, so rows that are plainly about other things need more evidence.
    limit = HIDDEN_LOSS + _separability(whole, unknown, fits[0].ridge) / 2
    is_hidden = loss > limit * unknown.rows / whole.rows
    # Where most hide, the rows are on the labels' subject. A label that the measure then misses would be unlearned.
    return is_hidden | (is_hidden.float().mean() > 0.5), lenient, fits[1]


def unlabeled_positives(features: Tensor, targets: Tensor, unknown: Tensor) -> Tensor:
    """The same for rows at hand, of whose `targets` some are `unknown`."""
    patterns, alike = unknown.unique(dim=1, return_inverse=True)
    whole, found = Statistics.of(features, targets), torch.zeros(len(alike), dtype=torch.bool)
    for index, rows in enumerate(patterns.T):
        if _can_hide(int(rows.sum()), len(rows)) and not rows.all():
            own = whole.leading(features.shape[1], (alike == index).nonzero()[:, 0].tolist())
            found[alike == index] = hidden_labels(own, Statistics.of(features[rows]))[0]
    return found


def _separability(whole: Statistics, part: Statistics, ridge: float) -> Tensor:
    """The R² of telling whether an unseen row is of the `part`."""
    sums = replace(whole, labels=["part"], cross=part.total[None], moments=part.total.new_full((1, 2), part.rows))
    fit = solve(sums, [len(whole.total)] * 2, regression=False, ridge=ridge, depth=0)
    return (1 - fit.held_out / fit.variance).clamp(min=0)


def _can_hide(unknown: float, rows: float) -> bool:
    """Whether `hidden_labels` could find any, with so many of the rows unknown."""
    return unknown > MIN_UNKNOWN_SHARE * rows


@dataclass(frozen=True)
class Group:
    """The rows of the `tasks` that were tagged for the same `labels`. Its `sums` are of the linear layer alone."""

    labels: frozenset[str]
    tasks: frozenset[str]
    sums: Statistics


@dataclass(frozen=True)
class Groups:
    """A row that is in none counts as tagged for every label."""

    groups: tuple[Group, ...] = ()

    def plus(self, others: Iterable[Group], sign: int = 1) -> Groups:
        found = {group.labels: group for group in self.groups}
        for other in others:
            if own := found.get(other.labels):
                found[other.labels] = Group(own.labels, own.tasks | other.tasks, own.sums.plus(other.sums, sign))
            elif sign > 0:
                found[other.labels] = other
        return Groups(tuple(group for group in found.values() if group.sums.rows > 0))

    def without(self, nodes: Tensor, tasks: Sequence[str]) -> Groups:
        """Each row of `nodes` came in one of the `tasks`."""
        parts = ((group, nodes[[task in group.tasks for task in tasks]]) for group in self.groups)
        return self.plus((replace(group, sums=Statistics.of(rows)) for group, rows in parts if len(rows)), -1)

    def renamed(self, old: str, new: str) -> Groups:
        names = ({new if label == old else label for label in group.labels} for group in self.groups)
        return Groups().plus(replace(one, labels=frozenset(own)) for one, own in zip(self.groups, names, strict=True))

    def refits(self, whole: Statistics) -> Iterator[tuple[Tensor, Tensor, Solution]]:
        """For labels that hide in the rows of the same groups: their positions in `whole`, their shares of the rows,
        and their fit."""
        alike = defaultdict(list)
        for position, label in enumerate(whole.labels):
            alike[tuple(at for at, group in enumerate(self.groups) if label not in group.labels)].append(position)
        for lacking, positions in alike.items():
            parts = [self.groups[at].sums for at in lacking]
            if _can_hide(sum(part.rows for part in parts), whole.rows):
                unknown = reduce(Statistics.plus, parts)
                is_hidden, used, fit = hidden_labels(whole.leading(len(unknown.total), positions), unknown)
                share = used.moments[:, 0] / used.rows
                yield torch.tensor(positions, device=share.device)[is_hidden], share[is_hidden], fit.only(is_hidden)

    def metadata(self) -> list[dict[str, Any]]:
        return [
            {"labels": sorted(one.labels), "tasks": sorted(one.tasks), "rows": one.sums.rows} for one in self.groups
        ]

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{PREFIX}{at}.{name}": tensor.clone()
            for at, group in enumerate(self.groups)
            for name, tensor in group.sums.tensors().items()
        }

    @classmethod
    def restored(
        cls, tensors: Mapping[str, Tensor], metadata: Collection[Mapping[str, Any]], nodes: int, device: torch.device
    ) -> Groups:
        def group(prefix: str, entry: Mapping[str, Any]) -> Group:
            own = {name.removeprefix(prefix): one for name, one in tensors.items() if name.startswith(prefix)}
            sums = Statistics.restored(own, entry["rows"], [], nodes, device)
            return Group(frozenset(entry["labels"]), frozenset(entry["tasks"]), sums)

        return cls().plus(group(f"{PREFIX}{at}.", entry) for at, entry in enumerate(metadata))
