"""Drive the shut-off through a task. A setting that the user gave stays as it is, and the others adapt."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from hf_incremental.config import DEFAULT_ALPHA
from hf_incremental.state import State
from hf_incremental.strategies.adaptive.strategy import AdaptiveRegularisation
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.fisher.strategy import FisherInformation
from hf_incremental.strategies.shutoff.callback import FisherShutoffCallback


class ShutOff(Strategy):
    settings = ("shutoff_mode", "shutoff_share", "alpha")

    def __init__(self, fisher: FisherInformation, adaptive: AdaptiveRegularisation) -> None:
        self._fisher, self._adaptive = fisher, adaptive
        self.callback: FisherShutoffCallback | None = None

    def before_task(self, context: TaskContext) -> None:
        if importance := self._fisher.to_hold(context):
            share, mode = self._share(context), context.config.shutoff_mode
            self.callback = FisherShutoffCallback(context.model, importance, share, mode, self._alpha(context))

    @contextmanager
    def while_training(self, context: TaskContext) -> Iterator[None]:
        def is_idle() -> bool:
            return bool(context.step and context.step.is_idle)

        is_fixed = not self._adaptive.is_active or context.config.shutoff_share is not None
        with self.callback.driven(is_fixed, is_idle) if self.callback else nullcontext():
            yield

    def before_step(self, context: TaskContext) -> None:
        if self.callback:
            # A resumed run must first get its share back.
            self._adaptive.before_step(context)
            self.callback.attach(context.args, self._share(context))

    def after_backward(self, context: TaskContext) -> None:
        if self.callback and context.step:
            self.callback.zero_gradients()
            self.callback.on_pre_optimizer_step(context.args, context.step.state, optimizer=context.step.optimizer)

    def after_step(self, context: TaskContext) -> None:
        if not (self.callback and context.step):
            return
        group = context.step.optimizer.param_groups[0]
        if context.config.alpha is None:
            # A pull-back that outlasted the learning rate would undo all that the shut-off weights have learned.
            schedule = group["lr"] / group["initial_lr"] if group.get("initial_lr") else 1
            self.callback.alpha = self._alpha(context) * schedule
        self.callback.on_optimizer_step(context.args, context.step.state, optimizer=context.step.optimizer)

    def consolidate(self, context: TaskContext, state: State) -> None:
        if self.callback:
            values = {"alpha": self._alpha(context), "share": self.callback.share}
            context.record["shutoff"] = values | {"layers": self.callback.layer_shares()}

    def _alpha(self, context: TaskContext) -> float:
        given = context.config.alpha
        return DEFAULT_ALPHA * self._adaptive.adaptation.strength if given is None else given

    def _share(self, context: TaskContext) -> float:
        given = context.config.shutoff_share
        return self._adaptive.adaptation.share if given is None else given
