"""Each step of a language model replays a few old examples in a pass of its own, so that packing, streams and custom
losses stay as they are for the new ones."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.backend.distributed import shard
from hf_incremental.data import Batch, on_device
from hf_incremental.data.padding import IGNORED
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.token_losses import DISTILL_SCALE, divergence, likeliest

REPLAY_PER_NEW_ROW = 0.25


class TokenDistillation(Strategy):
    """`predicted` turns labels into the token that the logits at each position are to predict."""

    settings = ("distill", "distill_weight")

    def __init__(self, predicted: Callable[[Tensor], Tensor]) -> None:
        self._predicted = predicted
        self._previous: dict[int, tuple[Tensor, ...]] = {}

    def before_task(self, context: TaskContext) -> None:
        task, args = context.task_type, context.args
        self._replay = replay = context.examples.from_records(context.replayed)
        self._order = np.random.default_rng([args.seed, context.number]).permutation(len(replay))
        self._tokens = np.array([int(task.amount(replay.batch([at]))) for at in range(len(replay))])
        self._per_step = math.ceil(REPLAY_PER_NEW_ROW * context.step_rows) if len(replay) else 0

        def likeliest_tokens(batch: Batch) -> list[tuple[Tensor, ...]]:
            counted = task.counted(batch)
            parts = likeliest(task.outputs(context.model, batch)["logits"][counted])
            return list(zip(*(part.cpu().split(counted.sum(1).tolist()) for part in parts), strict=True))

        if context.config.distill != "none":
            drawn = self._order[: args.max_steps * self._per_step if args.max_steps > 0 else None].tolist()
            found = context.inference.map(replay.only(drawn), likeliest_tokens, "Computing distillation targets")
            self._previous = dict(zip(drawn, found, strict=True))

    def before_step(self, context: TaskContext) -> None:
        """Which examples a step replays depends on the seed and the step alone."""
        step, args = context.step, context.args
        if not (step and self._per_step):
            return
        turns = np.arange(self._per_step) + step.state.global_step * self._per_step
        positions, size = self._order.take(turns, mode="wrap").tolist(), args.train_batch_size * args.world_size
        weight = DISTILL_SCALE * context.config.distill_weight * context.emphasis * args.world_size
        weight /= max(1, int(self._tokens[positions].sum()))
        for start in range(0, len(positions), size):
            own, step.is_idle = shard(positions[start : start + size], args.process_index, args.world_size)
            step.backward(partial(self._loss, context, own, weight * (not step.is_idle)))

    def _loss(self, context: TaskContext, positions: list[int], weight: float, model: nn.Module) -> Tensor:
        batch = self._replay.batch(positions)
        labels = self._predicted(batch["labels"]).flatten()
        # Indices found on the host, where a mask would make it wait for the device.
        places = (labels != IGNORED).nonzero()[:, 0]
        logits = context.task_type.outputs(model, on_device(batch, next(model.parameters())))["logits"].flatten(0, 1)
        logits = logits.index_select(0, places.to(logits.device, non_blocking=True))
        if not self._previous:
            targets = labels[places].to(logits.device, non_blocking=True)
            return weight * functional.cross_entropy(logits.float(), targets, reduction="sum")
        parts = zip(*(self._previous[at] for at in positions), strict=True)
        previous = (torch.cat(part).to(logits.device, non_blocking=True) for part in parts)
        return weight * divergence(logits, *previous).sum()
