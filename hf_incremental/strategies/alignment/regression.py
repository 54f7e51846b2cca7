"""Alignment for a regression, which must learn alike at any scale of its targets."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data.sampling import sampled
from hf_incremental.head import find_head, head_in_float32, head_values
from hf_incremental.strategies.alignment.pooled import PooledAlignment
from hf_incremental.strategies.alignment.refit import WeightedFeatures, least_squares_head
from hf_incremental.strategies.alignment.statistics import CHUNK_ROWS, LabelStatistics
from hf_incremental.strategies.context import TaskContext

# Of a first head's weights, as a multiple of the targets' spread. One that fitted the examples already would leave the
# encoder nothing to learn.
FIRST_NORM = 0.5


class RegressionAlignment(PooledAlignment):
    min_old_share = 0.0

    @contextmanager
    def while_training(self, context: TaskContext) -> Iterator[None]:
        """A first head reads no faint directions, so dropout stays."""
        with super().while_training(context) if context.has_old else nullcontext(), head_in_float32(context.model):
            yield

    def after_backward(self, context: TaskContext) -> None:
        """An optimizer's steps and its epsilon have no unit. So the head waits for its refit, and the others get the
        gradients that standardised targets would give."""
        if context.config.realign_head and self.loss_unit:
            head = set(find_head(context.model).parameters())
            for parameter in context.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(0 if parameter in head else 1 / self.loss_unit)

    def _start(self, context: TaskContext) -> None:
        """A trained head stays. Refitted to the new targets, it would magnify every drift of the old examples."""
        if context.has_old or not context.config.realign_head:
            return
        some = sampled(len(context.new), CHUNK_ROWS)
        features, targets = context.initial_features[some], self._targets(context, some)
        direction = functional.normalize((targets - targets.mean(0)).T @ (features - features.mean(0)), eps=1e-30)
        weight = FIRST_NORM * targets.std(0, correction=0)[:, None] * direction
        self.previous_head = weight, targets.mean(0) - weight @ features.mean(0)
        self._set_head(context, *self.previous_head, self.seen)

    def _previous(self, context: TaskContext, features: Tensor) -> Tensor:
        return functional.linear(features, *self.previous_head)

    def _fit(self, context: TaskContext, examples: WeightedFeatures, seen: LabelStatistics) -> tuple[Tensor, Tensor]:
        return least_squares_head(examples, *head_values(context.model), seen)

    def _counts(self, context: TaskContext) -> Tensor:
        return torch.ones(len(context.examples.names))
