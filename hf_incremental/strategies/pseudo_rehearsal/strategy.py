"""What a model without old examples rehearses in their place."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.backend.distributed import on_main
from hf_incremental.data import Inference, ListedInputs
from hf_incremental.data.decoding import Transcript
from hf_incremental.data.examples import Examples
from hf_incremental.data.padding import IGNORED
from hf_incremental.files.conversations import Conversation
from hf_incremental.files.table import quoted
from hf_incremental.state import State
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.alignment.strategy import ClassifierAlignment, label_ids
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.language import REPLAY_PER_NEW_ROW, conversations_per_step
from hf_incremental.strategies.pseudo_rehearsal.conversations import Order
from hf_incremental.strategies.pseudo_rehearsal.generation import random_texts
from hf_incremental.strategies.pseudo_rehearsal.inversion import inverted_features
from hf_incremental.strategies.pseudo_rehearsal.unlabeled import refuse_unprotected
from hf_incremental.strategies.replay.memory import PLACES_PER_HELD_ROW
from hf_incremental.strategies.replay.schedule import replay_draws
from hf_incremental.strategies.replay.strategy import MAX_HELD_ROWS

logger = logging.getLogger(__name__)
INVERTED = "recalled"
"""Among the stored statistics: for each label, whether it is known mostly from model inversion."""
# With so many examples in one task, it no longer is.
KNOWN_ROWS = 100
MIN_INVERTED_ROWS = 30
MIN_ROWS, REAL_ROWS = 10, 3
# So few labels are broad ones, whose inputs inversion does not find.
FEW_LABELS = 10
RANDOM_ROWS = 256
GENERATED_ROWS, GENERATED_TOKENS = (32, 256), (32, 128)
# Beyond so many, conversations are replayed more than once.
MAX_CONVERSATIONS = 4096
LONG_REPLY = (96, 256)


class ModelInversion(Strategy):
    """Gives the `alignment` statistics for a classifier's labels of which it has had no labelled examples: from
    self-labelled ones where there are enough, and else by inversion. List it after `UnlabeledReplay`."""

    def __init__(self, alignment: ClassifierAlignment) -> None:
        self._alignment = alignment
        self._inverted = self._covered = torch.zeros(0, dtype=torch.long)

    def select_examples(self, context: TaskContext) -> None:
        if not 0 < len(context.learned) <= FEW_LABELS or context.pseudo_labelled:
            return
        shown = Counter(context.examples.targets) + Counter(record["label"] for record in context.replayed)
        least = MIN_ROWS if context.examples.labels().difference(context.learned) else 1
        is_known = ~self._flagged(context) & ("means" in context.statistics)
        stored = {record["label"] for record in context.replayed if "means" not in context.statistics}
        names = (name for name, known in zip(context.examples.names, is_known, strict=True) if not known)
        if blind := [name for name in names if name in context.learned and name not in stored and shown[name] < least]:
            refuse_unprotected(context, f"its labels {quoted(blind, 5)}")

    def before_task(self, context: TaskContext) -> None:
        pseudo_labelled = context.examples.from_records(context.pseudo_labelled)
        ids = context.task_type.label_tensors(pseudo_labelled.targets, pseudo_labelled.names, {})["labels"]
        # Without a ledger, the statistics are from `prepare`, of inputs that nobody had screened.
        is_weak = self._lacking(context) | self._flagged(context) | context.ledger.is_blank
        is_covered = is_weak & (ids.bincount(minlength=len(is_weak)) >= MIN_ROWS)
        features = torch.zeros(0, context.task_type.output_layer().in_features)
        if is_weak[ids].any():
            features = pseudo_labelled.features_and_losses(context.inference, "Computing features").features
        if is_covered.any():
            self._covered, earlier = is_covered.nonzero()[:, 0], self._alignment.earlier(context)
            self._alignment.replace_earlier(earlier.recounted(earlier.counts * ~is_covered))
            self._add(context, features[is_covered[ids]], ids[is_covered[ids]])
        lacking = self._lacking(context)
        self._invert(context, lacking, (features[lacking[ids]], ids[lacking[ids]]) if lacking[ids].any() else None)

    def consolidate(self, context: TaskContext, state: State) -> None:
        if len(context.new):
            # Where nothing was trained, the examples are old ones, and their labels need no inversion.
            self._invert(context, self._lacking(context) & (self._shown(context) == 0))
            flagged = self._flagged(context).index_fill(0, self._covered, False).index_fill(0, self._inverted, True)
            flagged &= self._shown(context) < KNOWN_ROWS
            state.statistics |= {INVERTED: flagged} if flagged.any() else {}

    def _flagged(self, context: TaskContext) -> Tensor:
        stored = context.statistics.get(INVERTED, torch.zeros(0, dtype=torch.bool))
        return functional.pad(stored, (0, len(context.is_old) - len(stored)))

    def _lacking(self, context: TaskContext) -> Tensor:
        return context.is_old & (self._alignment.earlier(context).counts == 0)

    def _shown(self, context: TaskContext) -> Tensor:
        return label_ids(context)[: len(context.new)].bincount(minlength=len(context.is_old))

    def _invert(self, context: TaskContext, lacking: Tensor, real: tuple[Tensor, Tensor] | None = None) -> None:
        if not lacking.any():
            return
        self._inverted = labels = lacking.nonzero()[:, 0]
        logger.warning(
            f"The model has no examples of {len(labels):,} labels, or too few, so they are kept by pseudo-rehearsal. "
            "They can still lose to a new label: measure them on evaluation rows, and give it more unlabelled inputs."
        )
        features, ids = on_main(lambda: inverted_features(context.inference, context.new, labels, context.args.seed))
        if real:
            # So many real ones of a label count as much as all its inverted ones.
            copies = math.ceil(len(ids) / len(labels) / REAL_ROWS)
            features, ids = torch.cat([features, real[0].repeat(copies, 1)]), torch.cat([ids, real[1].repeat(copies)])
        self._add(context, features, ids)

    def _add(self, context: TaskContext, features: Tensor, ids: Tensor) -> None:
        # How many examples an old label had is unknown, so it counts as much as a new one.
        count = max(len(context.new) / len(context.new.labels()), MIN_INVERTED_ROWS) * len(ids.unique())
        found = LabelStatistics.empty(features.shape[1]).add(features, ids).weighted(count / len(ids))
        self._alignment.replace_earlier(self._alignment.earlier(context).beside(found))


def random_examples(context: TaskContext, count: int = RANDOM_ROWS) -> Examples:
    """Random tokens, with what the model makes of them as their targets."""
    texts = random_texts(context.model, context.processor, count, context.args.seed)
    inputs = ListedInputs(texts, context.examples.inputs.padding)
    return Examples(context.task_type, inputs, [], []).self_labelled(context.inference)


class RandomReplay(Strategy):
    """For a model of which nothing is known that could be replayed. List it before the head grows."""

    def select_examples(self, context: TaskContext) -> None:
        if self._is_blind(context) and not context.task_type.has_labels:
            refuse_unprotected(context, "its old data")
        elif self._is_blind(context) and (lacking := sorted(set(context.learned) - context.examples.labels())):
            refuse_unprotected(context, f"its labels {quoted(lacking, 5)}")

    def before_task(self, context: TaskContext) -> None:
        if self._is_blind(context):
            examples = random_examples(context)
            context.replayed = examples.records(range(len(examples)))
            context.replay_draws = replay_draws(len(context.new), len(examples))

    def _is_blind(self, context: TaskContext) -> bool:
        return context.has_old and not context.replayed and not context.statistics.keys() - {"counts"}


class GenerativeReplay(Strategy):
    """A language model without stored examples samples some from itself. `generate` takes their number and length,
    and gives any unlabelled texts in their place."""

    settings = ("generated_rows", "unlabeled_dataset")

    def __init__(self, generate: Callable[[TaskContext, int, int], Examples]) -> None:
        self._generate = generate

    def select_examples(self, context: TaskContext) -> None:
        if not context.has_old or (context.replayed and context.unlabeled is None):
            return
        args, new = context.args, context.examples
        trained = args.max_steps * context.step_rows if args.max_steps > 0 else new.size * args.num_train_epochs
        count = int(np.clip(REPLAY_PER_NEW_ROW * trained + MAX_HELD_ROWS, *GENERATED_ROWS))
        examples = self._generate(context, count, int(np.clip(np.median(new.lengths), *GENERATED_TOKENS)))
        if not len(examples):
            logger.warning(
                "The model has no stored rows and generates none, so nothing is replayed. Run `prepare` on a sample "
                "of its old data first."
            )
        held = min(MAX_HELD_ROWS, len(examples) // PLACES_PER_HELD_ROW)
        context.held_out = examples.records(range(held), held_out=True) + context.held_out
        context.replayed = examples.records(range(held, len(examples))) + context.replayed


class ConversationReplay(Strategy):
    """A chat model writes conversations in every task, for a distillation to replay. Those are never stored."""

    settings = ("generated_rows", "unlabeled_dataset")

    def __init__(
        self, write: Callable[[Inference, Order], list[Transcript]], unlabeled: Sequence[Conversation]
    ) -> None:
        self._write, self._unlabeled = write, unlabeled
        self.conversations: list[Transcript] = []

    def select_examples(self, context: TaskContext) -> None:
        new, given = context.examples.inputs.unpadded(range(len(context.examples))), context.config.generated_rows
        count = min(context.steps * conversations_per_step(context), MAX_CONVERSATIONS) if given is None else given
        # Protection that adapts needs some that are not replayed, and a checkpoint then keeps those.
        adapts = context.config.adapts(context.protection) and all(record["task"] for record in context.held_out)
        held = min(MAX_HELD_ROWS, math.ceil(count / PLACES_PER_HELD_ROW)) * adapts
        replies = np.median([int((row["labels"] != IGNORED).sum()) for row in new])
        seed, tokens = (context.args.seed, context.number), [row["input_ids"].tolist() for row in new]
        order = Order(count, int(np.clip(2 * replies, *LONG_REPLY)), seed, tokens, self._unlabeled)
        self.conversations += self._write(context.inference, order)
        if count and not self.conversations:
            logger.warning(
                "The model wrote no conversations, so nothing keeps its general abilities. "
                "Give it some requests as `unlabeled_dataset`."
            )
        if self._unlabeled and count:
            context.record["rows_unlabeled"] = len(self._unlabeled)
        elif self._unlabeled:
            logger.warning("With `generated_rows` at 0, the unlabelled requests are not used.")
        # The user's traffic must not be stored.
        apart = (
            self._write(context.inference, replace(order, count=held, seed=(*seed, 1), unlabeled=())) if held else []
        )
        context.held_out = self.examples(context, apart).records(range(len(apart)), held_out=True) + context.held_out

    def examples(self, context: TaskContext, written: Sequence[Transcript] | None = None) -> Examples:
        rows = [one.example() for one in (self.conversations if written is None else written)]
        return Examples(context.task_type, ListedInputs(rows, context.examples.inputs.padding), [()] * len(rows), [])
