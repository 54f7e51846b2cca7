"""Distillation for a model with one vector of features an example.

The previous model's features are computed once, before training, so no second model runs or takes memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch
from hf_incremental.head import head_inputs
from hf_incremental.strategies.alignment.strategy import Alignment
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.losses import Divergence, feature_metric
from hf_incremental.types import Outputs


class FeatureDistillation(Strategy):
    """Penalises the squared distance that the head's input has moved. List it after the `alignment`."""

    settings = ("distill", "distill_weight")

    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._weight = alignment, 0.0

    def before_task(self, context: TaskContext) -> None:
        # A fresh head that only gradient descent trains cannot read features that are held at their pretrained scale.
        if context.has_old or context.config.realign_head:
            self._metric = feature_metric(self._alignment.seen).to(context.task_type.output_layer().weight.device)
            # What there is to keep, against what there is to learn.
            share = max(self._alignment.min_old_share, 1 - len(context.new) / self._alignment.all_rows)
            self._weight = context.config.distill_weight * share * self._alignment.loss_unit

    @contextmanager
    def while_training(self, context: TaskContext) -> Iterator[None]:
        with head_inputs(context.model) as self._seen:
            yield

    def penalty(self, context: TaskContext, batch: Batch, outputs: Outputs) -> Tensor | None:
        if not (self._weight and context.step):
            return None
        features = context.task_type.pooled(self._seen[0], batch).float()
        previous = context.initial_features[context.step.positions].to(features, non_blocking=True)
        return context.emphasis * self._weight * ((features - previous) @ self._metric).square().sum(1).mean()


class LogitDistillation(Strategy):
    """Learning without Forgetting: penalises the `divergence` of the old outputs. List it after the `alignment`."""

    settings = ("distill", "distill_weight")

    def __init__(self, alignment: Alignment, divergence: Divergence) -> None:
        self._alignment, self._divergence = alignment, divergence

    def before_task(self, context: TaskContext) -> None:
        device = context.task_type.output_layer().weight.device
        self._old = context.is_old.nonzero()[:, 0].to(device)
        self._head = [values[context.is_old].to(device) for values in self._alignment.previous_head]

    def penalty(self, context: TaskContext, batch: Batch, outputs: Outputs) -> Tensor | None:
        if not (context.has_old and context.step):
            return None
        logits = outputs["logits"].index_select(1, self._old).float()
        features = context.initial_features[context.step.positions].to(logits, non_blocking=True)
        divergence = self._divergence(logits, functional.linear(features, *self._head))
        return context.emphasis * context.config.distill_weight * divergence
