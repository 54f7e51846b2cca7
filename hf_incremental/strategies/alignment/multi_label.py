"""Alignment for a multi-label classifier, whose tasks may each be tagged for only their own labels."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch
from hf_incremental.data.sampling import sampled
from hf_incremental.head import head_values, set_head
from hf_incremental.strategies.alignment.growth import label_counts
from hf_incremental.strategies.alignment.pooled import PooledAlignment
from hf_incremental.strategies.alignment.refit import WeightedFeatures, logistic_head
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.alignment.strategy import TRAINING_TEMPERATURE
from hf_incremental.strategies.context import TaskContext

# An old label that fewer new and stored rows show keeps its probabilities, even in a fully tagged file.
MIN_SHOWING_ROWS = 5
COMPARED_ROWS = 4096


class MultiLabelAlignment(PooledAlignment):
    """Where an old label is unknown, the previous model's probability is its target. Where a new one is, the row counts
    little in the head's fit, and training keeps to what that fit makes of it."""

    settings = (*PooledAlignment.settings, "fully_tagged")

    def __init__(self, unlabeled_positives: Callable[[Tensor, Tensor, Tensor], Tensor], unknown_weight: float) -> None:
        """`unlabeled_positives` tells from features, targets and which are unknown, which labels apply unseen."""
        self._unlabeled_positives, self._unknown_weight = unlabeled_positives, unknown_weight

    def before_task(self, context: TaskContext) -> None:
        super().before_task(context)
        if context.config.realign_head:
            softened = (values / TRAINING_TEMPERATURE for values in head_values(context.model))
            set_head(context.model, context.examples.names, *softened)
        self._first_head = head_values(context.model)

    def before_batch(self, context: TaskContext, batch: Batch) -> None:
        if context.step:
            positions = context.step.positions
            fitted = functional.linear(context.initial_features[positions], *self._first_head).sigmoid()
            targets = self._targets(context, positions).where(~self._unknown[positions] | context.is_old, fitted)
            batch["labels"] = targets.to(batch["labels"], non_blocking=True)

    def _start(self, context: TaskContext) -> None:
        unknown, count = self._untagged(context), len(context.training)
        unknown &= self._has_positives(context, unknown)
        # Where few real examples show an old label, they could only teach its absence. Random texts are not real.
        stored = (record for record in context.replayed if record["task"] or context.has_unlabeled)
        real = context.new.targets + [record["label"] for record in stored]
        shown = Counter(label for target in real for label in target)
        is_rare = torch.tensor([shown[name] < MIN_SHOWING_ROWS for name in context.examples.names])
        self._unknown = unknown[:count] | (is_rare & context.is_old)
        if self._drawn:
            self._drawn = replace(self._drawn, target_weights=self._target_weights(unknown[count:], context))
        self._refit(context, list(range(count)), context.initial_features, self._drawn, self.seen)

    def _untagged(self, context: TaskContext) -> Tensor:
        """For each training example and each drawn feature, the labels that its task did not list."""
        names, listed = context.examples.names, defaultdict[int, set[str]](set)
        listed[context.number] = context.tagged_labels
        for record in context.replayed + context.held_out:
            listed[record["task"]].update(record["label"])
        listed[context.number + 1] = set(context.learned)
        lacks = torch.tensor([[name not in listed[task] for name in names] for task in range(context.number + 2)])
        drawn = [context.number + 1] * (len(self._drawn.features) if self._drawn else 0)
        return lacks[[context.number] * len(context.new) + [record["task"] for record in context.replayed] + drawn]

    def _has_positives(self, context: TaskContext, unknown: Tensor) -> Tensor:
        """For each label, whether the examples that were not tagged for it include some like its own."""
        new, count = len(context.new), len(context.training)
        # Drawn features stand for the old examples, and must not outnumber them.
        drawn = min(len(unknown) - count, int(self._stored(context).counts[0]))
        real = [*sampled(new, COMPARED_ROWS), *range(new, count)]
        features, targets = context.initial_features[real], super()._targets(context, real)
        if self._drawn:
            features = torch.cat([features, self._drawn.features[:drawn]])
            targets = torch.cat([targets, self._drawn.targets[:drawn].round()])
        return self._unlabeled_positives(features, targets, unknown[[*real, *range(count, count + drawn)]])

    def _target_weights(self, unknown: Tensor, context: TaskContext) -> Tensor:
        return torch.where(unknown & ~context.is_old, self._unknown_weight, 1.0)

    def _targets(self, context: TaskContext, positions: list[int]) -> Tensor:
        previous = self._previous(context, context.initial_features[positions])
        return torch.where(self._unknown[positions], previous, super()._targets(context, positions))

    def _examples(
        self, context: TaskContext, positions: list[int], features: Tensor, weights: Tensor
    ) -> WeightedFeatures:
        target_weights = self._target_weights(self._unknown[positions], context)
        return replace(super()._examples(context, positions, features, weights), target_weights=target_weights)

    def _previous(self, context: TaskContext, features: Tensor) -> Tensor:
        return functional.linear(features, *self.previous_head).sigmoid() * context.is_old

    def _draws_features(self, context: TaskContext) -> bool:
        """One Gaussian is too coarse for labels, so they have it only for want of replay examples."""
        return not context.replayed

    def _reweighted(self, context: TaskContext, examples: WeightedFeatures) -> WeightedFeatures:
        """Unseen examples of a label score lower than those it was fitted to, the more so the more features there are
        for each of them."""
        is_listed, width = examples.targets == 1, examples.features.shape[1]
        weights = (1 + width / self._counts(context).clamp(min=MIN_SHOWING_ROWS)).where(is_listed, 1)
        return replace(examples, target_weights=examples.target_weights * weights)

    def _fit(self, context: TaskContext, examples: WeightedFeatures, seen: LabelStatistics) -> tuple[Tensor, Tensor]:
        return logistic_head(examples, *head_values(context.model), seen)

    def _counts(self, context: TaskContext) -> Tensor:
        return label_counts(context)
