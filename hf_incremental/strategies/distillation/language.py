"""Each step of a language model replays a few old examples in a pass of its own, so that packing, streams and custom
losses stay as they are for the new ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.backend.distributed import shard
from hf_incremental.data import Batch, ListedInputs
from hf_incremental.data.decoding import Likeliest, Transcript, divergence, likeliest
from hf_incremental.data.padding import IGNORED
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.token_losses import DISTILL_SCALE

# Old examples that each step replays, in a pass of its own, for each new one.
REPLAY_PER_NEW_ROW = 0.25
# Small steps need this many conversations, or three for four new examples. With fewer, short questions or
# instructions are lost.
MIN_CONVERSATIONS = 6
# A reply's first token decides its manner, and is the first to be lost.
FIRST_TOKEN_WEIGHT = 10.0


def conversations_per_step(context: TaskContext) -> int:
    return math.ceil(max(REPLAY_PER_NEW_ROW * context.step_rows, min(MIN_CONVERSATIONS, 0.75 * context.step_rows)))


@dataclass
class _Replayed:
    inputs: Batch
    tokens: Tensor
    """That are to be predicted."""
    weights: Tensor
    previous: Likeliest | None = None


class TokenDistillation(Strategy):
    """`predicted` turns labels into the token that the logits at each position are to predict, and `target_logits`
    runs a model on a batch for those logits. `conversations` are replayed beside the stored examples."""

    settings = ("distill", "distill_weight")

    def __init__(
        self,
        predicted: Callable[[Tensor], Tensor],
        target_logits: Callable[[nn.Module, Batch], Tensor],
        conversations: Sequence[Transcript] = (),
        strength: float = 1.0,
    ) -> None:
        self._predicted, self._target_logits, self._conversations = predicted, target_logits, conversations
        self._strength = strength

    def before_task(self, context: TaskContext) -> None:
        stored, random = (
            context.examples.from_records(context.replayed),
            np.random.default_rng([context.args.seed, context.number]),
        )
        per_step, self._padding = math.ceil(REPLAY_PER_NEW_ROW * context.step_rows), stored.inputs.padding
        drawn = random.permutation(len(stored))[: context.steps * per_step].tolist()
        old = [self._replayed(inputs) for inputs in stored.inputs.unpadded(drawn)]
        written = [
            self._replayed(self._conversations[at].example(), self._conversations[at])
            for at in random.permutation(len(self._conversations)).tolist()
        ]
        self._pools = [(old, per_step), (written, conversations_per_step(context))]

        def likeliest_tokens(batch: Batch) -> list[Likeliest]:
            sizes = (self._predicted(batch["labels"]) != IGNORED).sum(1).tolist()
            parts = likeliest(self._target_logits(context.model, {key: value.cpu() for key, value in batch.items()}))
            return list(zip(*(part.cpu().split(sizes) for part in parts), strict=True))

        if context.config.distill != "none":
            inputs = ListedInputs([one.inputs for one in old], self._padding)
            for one, found in zip(
                old, context.inference.map(inputs, likeliest_tokens, "Computing distillation targets"), strict=True
            ):
                one.previous = found

    def before_step(self, context: TaskContext) -> None:
        """Which examples a step replays depends on the seed and the step alone."""
        step, args, chosen = context.step, context.args, list[tuple[_Replayed, float]]()
        assert step
        weight = DISTILL_SCALE * self._strength * context.config.distill_weight * context.emphasis * args.world_size
        for pool, count in self._pools:
            turn = [pool[(step.state.global_step * count + at) % len(pool)] for at in range(count if pool else 0)]
            total = max(1.0, sum(float(one.weights.sum()) for one in turn))
            chosen += [(one, weight / total) for one in turn]
        for start in range(0, len(chosen), size := args.train_batch_size * args.world_size):
            own, step.is_idle = shard(chosen[start : start + size], args.process_index, args.world_size)
            weights = torch.cat([one.weights * factor * (not step.is_idle) for one, factor in own])
            step.backward(partial(self._loss, [one for one, _ in own], weights, context.config.distill != "none"))

    def _replayed(self, inputs: Batch, conversation: Transcript | None = None) -> _Replayed:
        labels = self._predicted(inputs["labels"])
        tokens = labels[labels != IGNORED]
        if conversation is None:
            return _Replayed(inputs, tokens, torch.ones(len(tokens)))
        weights = [1.0 if at - 1 in conversation.targets else FIRST_TOKEN_WEIGHT for at in conversation.targets]
        return _Replayed(inputs, tokens, torch.tensor(weights), conversation.distributions())

    def _loss(self, examples: list[_Replayed], weights: Tensor, distills: bool, model: nn.Module) -> Tensor:
        logits = self._target_logits(model, self._padding.join([one.inputs for one in examples]))

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts)).to(logits.device, non_blocking=True)

        if distills:
            losses = divergence(logits, *map(joined, zip(*(one.previous or () for one in examples), strict=True)))
        else:
            losses = functional.cross_entropy(
                logits.float(), joined([one.tokens for one in examples]), reduction="none"
            )
        return (joined([weights]) * losses).sum()
