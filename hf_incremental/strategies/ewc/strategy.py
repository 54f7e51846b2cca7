"""Add the elastic penalty's gradient to each step."""

from hf_incremental.state import State
from hf_incremental.strategies.adaptive.strategy import AdaptiveRegularisation
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.ewc.penalty import ElasticPenalty
from hf_incremental.strategies.fisher.strategy import FisherInformation


class EWC(Strategy):
    settings = ("ewc_lambda",)

    def __init__(self, fisher: FisherInformation, adaptive: AdaptiveRegularisation) -> None:
        self._fisher, self._adaptive = fisher, adaptive
        self._penalty: ElasticPenalty | None = None

    def before_task(self, context: TaskContext) -> None:
        if importance := self._fisher.to_hold(context):
            self._penalty = ElasticPenalty(context.model, importance, context.config.ewc_lambda)
            self._first = self._penalty.strength

    def after_backward(self, context: TaskContext) -> None:
        if self._penalty and context.step:
            self._penalty.strength = self._lambda(context)
            self._penalty.add_gradient(context.step.loss_scale)

    def consolidate(self, context: TaskContext, state: State) -> None:
        if self._penalty:
            context.record["ewc_lambda"] = self._lambda(context)

    def _lambda(self, context: TaskContext) -> float:
        return self._first * (self._adaptive.adaptation.strength if context.config.ewc_lambda is None else 1)
