"""Note the model's answers before a task, and record their drift after it."""

from collections.abc import Callable

from hf_incremental.data import Inference
from hf_incremental.evaluation.drift import Baseline
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext


class DriftMeasure(Strategy):
    def __init__(self, baseline: Callable[[Inference], Baseline]) -> None:
        self._answer = baseline
        self._baseline: Baseline | None = None

    def before_task(self, context: TaskContext) -> None:
        self._baseline = self._answer(context.inference)

    def consolidate(self, context: TaskContext, state: State) -> None:
        if self._baseline:
            context.record["drift"] = self._baseline.drift(context.inference)
