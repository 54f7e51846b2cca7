"""Adapt a task's protection while it trains, from rows that no step uses."""

import math
from contextlib import nullcontext
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from hf_incremental.backend.distributed import distributed_context, from_main
from hf_incremental.backend.sharding import is_sharded, reshard
from hf_incremental.data import for_each_row
from hf_incremental.data.sampling import fixed_seed, sampled
from hf_incremental.evaluation.held_out import HeldOutSet
from hf_incremental.strategies.adaptation import MARGIN, Adaptation, excess, fair_excess
from hf_incremental.tasks import Examples
from hf_incremental.trainer.finetune import FinetuneTask

MAX_CHECKS = 32
OLD_ROWS, OLD_TOKENS = 256, 3072
NEW_SHARE = 1 / 3
# Rows trained on, for each row that a check reads. Training a row costs about three readings.
TRAINED_PER_CHECKED = 3
_LOGGED = "protection_strength"


class Steering(TrainerCallback):
    """Create it before the first step. Its state goes to the log history, from which a resumed run takes it."""

    def __init__(self, task: FinetuneTask, probe: HeldOutSet) -> None:
        self._task, self._limit = task, task.setting.config.max_forgetting
        old, new = probe.apart(task.number)
        size = min(OLD_ROWS, max(8, OLD_TOKENS // max(1, int(old.rows.lengths.mean()))))
        # A stated limit is on the probe's own scores, so it takes all of its rows.
        self._old = (
            old if self._limit is not None else HeldOutSet(old.source, old.rows.only(sampled(len(old.rows), size)), {})
        )
        # A task too small to set rows aside is judged by its own.
        fresh = new.rows if len(new.rows) else task.new
        self._new = fresh.only(sampled(len(fresh), math.ceil(size * NEW_SHARE)))
        self._start = self._losses() if self._limit is None else (0.0, 0.0)
        self._best_gain = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step_rows = state.train_batch_size * args.gradient_accumulation_steps * args.world_size
        checked = len(self._old.rows) + len(self._new) * (self._limit is None)
        affordable = math.ceil(TRAINED_PER_CHECKED * checked / step_rows)
        # Even a short task gets a few checks.
        self._interval = max(1, state.max_steps // MAX_CHECKS, min(affordable, state.max_steps // 4))
        if last := next((entry for entry in reversed(state.log_history) if _LOGGED in entry), None):
            self._task.protection.adapt(Adaptation(last[_LOGGED], last["protection_share"]))
            self._best_gain = last["best_gain"]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._interval or state.global_step >= state.max_steps:
            return
        # Each pass of a sharded model needs all processes, so they cannot take turns.
        with nullcontext() if is_sharded(self._task.model) else distributed_context(args):
            measured = self._measured()
        reshard(self._task.model)
        with distributed_context(args):
            forgotten, gain = from_main(measured)
        self._best_gain = max(self._best_gain, gain)
        over = (
            fair_excess(forgotten, gain, self._best_gain)
            if self._limit is None
            else excess(forgotten, MARGIN * self._limit)
        )
        adapted = self._task.protection.adaptation.after(over)
        self._task.protection.adapt(adapted)
        entry = {_LOGGED: adapted.strength, "protection_share": adapted.share, "forgotten": forgotten}
        state.log_history.append(
            entry | {"best_gain": self._best_gain, "epoch": state.epoch, "step": state.global_step}
        )

    def _measured(self) -> tuple[float, float]:
        """What has been forgotten, and, where no limit is stated, what has been gained."""
        if self._limit is None:
            old, new = self._losses()
            return old - self._start[0], self._start[1] - new
        with self._task.setting.autocast():
            return self._old.forgotten(self._old.rows.outcomes(self._task.model)) or 0.0, 0.0

    def _losses(self) -> tuple[float, float]:
        model = self._task.model

        def mean(rows: Examples) -> float:
            return fmean(for_each_row(model, rows, lambda batch: rows.losses(model, batch).tolist()))

        with self._task.setting.autocast(), fixed_seed():
            return mean(self._old.rows), mean(self._new)
