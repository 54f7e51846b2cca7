"""Learning without forgetting: a penalty for departing from the previous model on the task's own rows.

The previous model's features are computed once, before training, so no second model runs or takes memory.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.strategies.alignment.statistics import LabelStatistics

TEMPERATURE = 2.0
METRIC_SHRINKAGE = 3.0


class FeatureDistillation:
    """The squared distance that the head's input has moved, as a share of the features' total variance.

    Distances are taken after a mild whitening. The few directions that a task needs stay cheap to move, and
    collapsing all the others, which later labels will need, is dear.
    """

    def __init__(self, previous: Tensor, statistics: LabelStatistics, device: torch.device) -> None:
        self._previous = previous
        metric = statistics.whitening(METRIC_SHRINKAGE)
        total = statistics.within() + statistics.between()
        self._metric = (metric / (metric * (total @ metric)).sum().sqrt()).to(device)

    def __call__(self, positions: list[int], features: Tensor) -> Tensor:
        previous = self._previous[positions].to(features, non_blocking=True)
        return ((features - previous) @ self._metric).square().sum(1).mean()


class LogitDistillation:
    """LwF as published (eq. 2): the old labels' softened probabilities stay those of the previous model."""

    def __init__(self, previous: Tensor, head: nn.Linear, old: Tensor) -> None:
        self._previous, self._old = previous, old.to(head.weight.device)
        self._head, self._previous_head = head, copy.deepcopy(head).requires_grad_(False)

    def __call__(self, positions: list[int], features: Tensor) -> Tensor:
        teacher = self._softened(self._previous_head, self._previous[positions])
        student = self._softened(self._head, features)
        return TEMPERATURE**2 * functional.kl_div(student, teacher, reduction="batchmean", log_target=True)

    def _softened(self, head: nn.Linear, features: Tensor) -> Tensor:
        return (head(features.to(head.weight, non_blocking=True))[:, self._old].float() / TEMPERATURE).log_softmax(1)
