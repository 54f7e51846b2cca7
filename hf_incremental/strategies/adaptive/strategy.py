"""Check on held-out examples while a task trains, and strengthen or ease its protection."""

import math
from contextlib import nullcontext
from statistics import fmean

from hf_incremental.backend.distributed import distributed_context, from_main
from hf_incremental.backend.sharding import is_sharded, reshard
from hf_incremental.data.examples import Examples
from hf_incremental.data.sampling import fixed_seed, sampled
from hf_incremental.evaluation.held_out import HeldOutSet
from hf_incremental.strategies.adaptive.schedule import MARGIN, Adaptation, excess, fair_excess
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext

# Each check waits for the device. The interval is rounded down, so a task can have up to twice as many.
MAX_CHECKS = 32
# A check reads at most so many old examples, fewer if they are long, and this share as many new ones.
OLD_ROWS, OLD_TOKENS = 256, 3072
NEW_SHARE = 1 / 3
# Examples trained on, for each that a check reads. Training one costs about three forward passes.
TRAINED_PER_CHECKED = 3
_LOGGED = "protection_strength"


class AdaptiveRegularisation(Strategy):
    """Shut-off and EWC follow its `adaptation`. That goes to the log history, from which a resumed run takes it."""

    def __init__(self, strength: float = 1.0) -> None:
        self.adaptation, self.is_active = Adaptation(strength), False

    def before_task(self, context: TaskContext) -> None:
        held, self._limit = context.held_out_set, context.config.max_forgetting
        self.is_active = bool(
            held and held.has_older_than(context.number) and context.config.adapts(context.protection)
        )
        if not (held and self.is_active):
            return
        old, new = held.apart(context.number)
        size = min(OLD_ROWS, max(8, OLD_TOKENS // max(1, int(old.examples.lengths.mean()))))
        # A stated limit is on the whole held-out set.
        some = HeldOutSet(old.source, old.examples.only(sampled(len(old.examples), size)), {})
        self._old = some if self._limit is None else old
        # A task too small to hold examples out is judged by its own.
        fresh = new.examples if len(new.examples) else context.new
        self._new = fresh.only(sampled(len(fresh), math.ceil(size * NEW_SHARE)))
        self._start = self._losses(context) if self._limit is None else (0.0, 0.0)
        self._best_gain, self._interval = 0.0, 0

    def before_step(self, context: TaskContext) -> None:
        if not (self.is_active and context.step) or self._interval:
            return
        state, args = context.step.state, context.args
        step_rows = state.train_batch_size * args.gradient_accumulation_steps * args.world_size
        checked = len(self._old.examples) + len(self._new) * (self._limit is None)
        affordable = math.ceil(TRAINED_PER_CHECKED * checked / step_rows)
        # Even a short task gets a few checks.
        self._interval = max(1, state.max_steps // MAX_CHECKS, min(affordable, state.max_steps // 4))
        if last := next((entry for entry in reversed(state.log_history) if _LOGGED in entry), None):
            self._adapt(context, Adaptation(last[_LOGGED], last["protection_share"]))
            self._best_gain = last["best_gain"]

    def after_step(self, context: TaskContext) -> None:
        if not (self.is_active and context.step):
            return
        state, step = context.step.state, context.step.state.global_step + 1
        if step % self._interval or step >= state.max_steps:
            return
        # Each pass of a sharded model needs all processes, so they cannot take turns.
        with nullcontext() if is_sharded(context.model) else distributed_context(context.args):
            measured = self._measured(context)
        reshard(context.model)
        with distributed_context(context.args):
            forgotten, gain = from_main(measured)
        self._best_gain = best = max(self._best_gain, gain)
        over = fair_excess(forgotten, gain, best) if self._limit is None else excess(forgotten, MARGIN * self._limit)
        self._adapt(context, adapted := self.adaptation.after(over))
        entry = {_LOGGED: adapted.strength, "protection_share": adapted.share, "forgotten": forgotten}
        state.log_history.append(entry | {"best_gain": best, "epoch": state.epoch, "step": step})

    def _adapt(self, context: TaskContext, adaptation: Adaptation) -> None:
        self.adaptation = adaptation
        context.emphasis = 1.0 if self._limit is None else max(1.0, adaptation.strength) ** 0.5

    def _measured(self, context: TaskContext) -> tuple[float, float]:
        """What has been forgotten, and, where no limit is stated, what has been gained."""
        if self._limit is None:
            old, new = self._losses(context)
            return old - self._start[0], self._start[1] - new
        return self._old.forgotten(self._old.examples.predictions(context.inference)) or 0.0, 0.0

    @fixed_seed()
    def _losses(self, context: TaskContext) -> tuple[float, float]:
        def mean(examples: Examples) -> float:
            return fmean(context.inference.map(examples, lambda batch: examples.losses(batch).tolist()))

        return mean(self._old.examples), mean(self._new)
