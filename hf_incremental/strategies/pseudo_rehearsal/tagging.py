"""A tagger rehearses sentences that nobody has tagged, in a pass of its own, and keeps its outputs on them."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.backend.distributed import shard
from hf_incremental.data import Batch, ListedInputs, evaluating, on_device
from hf_incremental.data.examples import Examples
from hf_incremental.data.padding import MASK, SEGMENTS, spread, unpadded
from hf_incremental.data.sampling import sampled
from hf_incremental.files.table import quoted
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.token_losses import DISTILL_SCALE, merged
from hf_incremental.strategies.pseudo_rehearsal import sentences
from hf_incremental.strategies.pseudo_rehearsal.sentences import Tokens

Rehearsed = tuple[Batch, Tensor]
"""A sentence, and the previous model's logits."""
MAX_ROWS, OWN_ROWS = 2048, 1024
RANDOM_SHARE, REAL_SHARE = 0.25, 0.5
# Against the divergence of the probabilities, which alone keeps a new type from taking old entities.
LOGIT_WEIGHT = 0.3
# Generated sentences are a loose hold on real ones, so they weigh more than replay examples do.
STRENGTH = 4


class TagRehearsal(Strategy):
    """List it after the head has grown. `entity_type` gives a tag without its prefix, and `unprotected` the old types
    of which there are no tagged examples."""

    settings = ("generated_rows",)

    def __init__(self, entity_type: Callable[[str], str], unprotected: Callable[[TaskContext], set[str]]) -> None:
        self._entity_type, self._unprotected, self._rows = entity_type, unprotected, list[Rehearsed]()

    def before_task(self, context: TaskContext) -> None:
        names, background = context.examples.names, context.task_type.background
        self._outside = next((names.index(name) for name in background if name in context.learned), None)
        count = context.config.generated_rows
        count = min(MAX_ROWS, context.steps * context.step_rows) if count is None else count
        if not (count and context.config.distill != "none" and (types := self._unprotected(context))):
            return
        has_only_text = context.new.inputs.batch([0]).keys() <= {"input_ids", MASK, SEGMENTS}
        if has_only_text and hasattr(context.processor, "all_special_ids"):
            self._rows = self._generated(context, count, types)
        if not self._rows:
            logging.getLogger(__name__).warning(
                f"No sentences could be generated for {quoted(sorted(types), 5)}: that takes a tokenizer, and rows of "
                "text alone. Only the rows at hand protect them. Run `prepare` on old rows first."
            )

    def examples(self, context: TaskContext) -> Examples:
        """What it rehearses, with the previous model's tags."""
        names, inputs = context.examples.names, [inputs for inputs, _ in self._rows]
        tags = [[names[id] for id in logits.argmax(1).tolist()] for _, logits in self._rows]
        return Examples(context.task_type, ListedInputs(inputs, context.examples.inputs.padding), tags, names)

    def before_step(self, context: TaskContext) -> None:
        """Which rows a step rehearses depends on the seed and the step alone."""
        step, args, count = context.step, context.args, context.step_rows
        if not (self._rows and step):
            return
        chosen = [self._rows[(step.state.global_step * count + at) % len(self._rows)] for at in range(count)]
        weight = STRENGTH * DISTILL_SCALE * context.config.distill_weight * context.emphasis * args.world_size
        weight /= sum(len(logits) for _, logits in chosen)
        for start in range(0, count, size := args.train_batch_size * args.world_size):
            own, step.is_idle = shard(chosen[start : start + size], args.process_index, args.world_size)
            with evaluating(context.model):
                step.backward(partial(self._loss, context, own, weight * (not step.is_idle)))

    def _loss(self, context: TaskContext, rows: list[Rehearsed], weight: float, model: nn.Module) -> Tensor:
        batch = context.examples.inputs.padding.join([inputs for inputs, _ in rows])
        previous = spread([logits for _, logits in rows], batch, 0)
        batch = on_device(batch, next(context.model.parameters()))
        # Without dropout, since the targets had none: its noise would change a model that has not yet moved.
        present = context.task_type.outputs(model.eval(), batch)["logits"].float()
        previous, is_old = previous.to(present.device, non_blocking=True), context.is_old.to(present.device)
        # Probabilities say little of how sure a sure model is, and its logits do. A common shift changes nothing.
        moved = (present - previous) * is_old
        moved = (moved - moved.sum(-1, keepdim=True) / is_old.sum()) * is_old
        losses = LOGIT_WEIGHT * moved.square().sum(-1) / is_old.sum()
        if self._outside is not None:
            previous, present = (merged(one, self._outside, ~is_old) for one in (previous, present))
        losses += functional.kl_div(present.log_softmax(-1), previous.softmax(-1), reduction="none").sum(-1)
        return weight * (losses * batch[MASK]).sum()

    def _generated(self, context: TaskContext, count: int, types: set[str]) -> list[Rehearsed]:
        random, tokenizer = np.random.default_rng([context.args.seed, context.number]), context.processor
        some, special = context.new.only(sampled(len(context.new), OWN_ROWS)), set(tokenizer.all_special_ids)
        rows = _tokens(some)
        own = [_untagged(row, tags, special, context) for row, tags in zip(rows, some.targets, strict=True)]
        pseudo_labelled = _tokens(context.examples.from_records(context.pseudo_labelled))
        real = [words for row in pseudo_labelled if (words := [token for token in row if token not in special])]
        if not (own := [row for row in own if row] + real):
            return []
        words, (first, last) = sentences.whole_words(tokenizer, own), sentences.frame(tokenizer)
        names = [one if (one := self._entity_type(name)) in types else None for name in context.examples.names]

        def with_logits(rows: list[Tokens]) -> list[Rehearsed]:
            return _with_logits(context, [{"input_ids": torch.tensor(first + row + last)} for row in rows])

        drawn = sentences.random_rows(words, own, math.ceil(RANDOM_SHARE * count), random)
        drawn += [sentences.piece(real, random) for _ in range(min(2 * len(real), int(REAL_SHARE * count)))]
        found = with_logits(drawn)
        tags = [[names[id] for id in one.argmax(1).tolist()[len(first) : len(one) - len(last)]] for _, one in found]
        mentions = sentences.mentions(drawn, tags)
        found += with_logits(sentences.with_mentions(mentions, own, count - len(drawn), set(words), random))
        return [found[at] for at in random.permutation(len(found))]


def _tokens(examples: Examples) -> list[Tokens]:
    return [row["input_ids"].tolist() for row in examples.inputs.unpadded(range(len(examples)))]


def _untagged(row: Tokens, tags: list[str | None], special: set[int], context: TaskContext) -> Tokens:
    """Without its entities, on which the task has the say. A token without a tag goes with the one before."""
    kept, is_outside = [], True
    for token, tag in zip(row, tags, strict=True):
        is_outside = is_outside if tag is None else tag in context.task_type.background
        kept += [token] * (is_outside and token not in special)
    return kept


def _with_logits(context: TaskContext, rows: list[Batch]) -> list[Rehearsed]:
    def logits_of(batch: Batch) -> list[Tensor]:
        logits = context.task_type.outputs(context.model, batch)["logits"].float()
        return [one.masked_fill(~context.is_old, -1e4) for one in unpadded(logits, batch)]

    inputs = ListedInputs(rows, context.examples.inputs.padding)
    return list(zip(rows, context.inference.map(inputs, logits_of, "Generating replay data"), strict=True))
