"""Note the model's answers before a task, and record their drift after it."""

from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.evaluation.drift import Baseline, TargetLogits
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext


class DriftMeasure(Strategy):
    def __init__(self, template: ChatTemplate, target_logits: TargetLogits) -> None:
        self._template, self._target_logits = template, target_logits
        self._baseline: Baseline | None = None

    def before_task(self, context: TaskContext) -> None:
        self._baseline = Baseline.of(context.inference, self._template)

    def consolidate(self, context: TaskContext, state: State) -> None:
        if self._baseline:
            context.record["drift"] = self._baseline.drift(context.inference, self._target_logits)
