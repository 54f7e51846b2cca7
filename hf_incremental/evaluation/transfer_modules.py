"""The transfer metrics as `evaluate` metrics that need no network."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import evaluate

from hf_incremental.evaluation.transfer import History, transfer_metrics


class _HistoryMetric(evaluate.Metric):
    """Its examples are tasks: `compute(history=trainer.history)`. A metric that was not measured has no key."""

    prefix: str

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)

    def add(self, *, history: Mapping[str, Any], **_: Any) -> None:
        """Add one task's entry."""
        self.add_batch(history=[history])

    def add_batch(self, *, history: History, **_: Any) -> None:
        """Add the entries of several tasks, in the order in which they were learned."""
        # As text, since entries differ in their keys.
        super().add_batch(history=[json.dumps(entry) for entry in history])

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"history": datasets.Value("string")})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(self, history: Sequence[str], **_: Any) -> dict[str, float]:
        """`evaluate.combine` also passes on what the other metrics take."""
        metrics = transfer_metrics([json.loads(entry) for entry in history])
        return {name: value for name, value in metrics.items() if name.startswith(self.prefix)}


class AverageAccuracy(_HistoryMetric):
    """The mean over tasks of their present score: `average_accuracy`, `average_f1` or `average_loss`.

    Example:
        >>> AverageAccuracy().compute(history=trainer.history)
    """

    prefix = "average_"


class BackwardTransfer(_HistoryMetric):
    """The mean over earlier tasks of what they have gained since they were learned.

    Example:
        >>> BackwardTransfer().compute(history=trainer.history)
    """

    prefix = "backward_transfer"


class ForwardTransfer(_HistoryMetric):
    """The mean over later tasks of their score just before they were learned.

    Example:
        >>> ForwardTransfer().compute(history=trainer.history)
    """

    prefix = "forward_transfer"


class Forgetting(_HistoryMetric):
    """The mean over earlier tasks of the fall from their best score.

    Example:
        >>> Forgetting().compute(history=trainer.history)
    """

    prefix = "forgetting"
