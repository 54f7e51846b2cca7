"""Classifier alignment: fit the head to statistics of all its labels, before training and after it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.backend.overrides import replaced
from hf_incremental.data.examples import Examples, FeaturesAndLosses
from hf_incremental.head import find_head, head_values, set_head, silenced
from hf_incremental.state import State
from hf_incremental.strategies.alignment.earlier import earlier_statistics
from hf_incremental.strategies.alignment.growth import earlier_counts
from hf_incremental.strategies.alignment.softmax import Gradient, aligned_head
from hf_incremental.strategies.alignment.statistics import CHUNK_ROWS, LabelStatistics
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import HeadLoss, TaskContext

# A head that already fits the examples would leave the encoder no gradient to learn from.
TRAINING_TEMPERATURE = 2.0
# That head is replaced after training, and need not be fitted as well.
TRAINING_HEAD_STEPS = 50
# The training loop is skipped where the examples have one label, but for so few.
MIN_ROWS, MIN_SHARE = 10, 0.02


class Alignment(Strategy):
    """What `before_task` finds out is also what distillation needs."""

    settings: tuple[str, ...] = ("realign_head",)
    previous_head: tuple[Tensor, Tensor]
    seen: LabelStatistics
    """Of the old and the new examples, before training."""
    all_rows: float
    loss_unit = 1.0
    min_old_share = 0.1
    """Distillation keeps so much of the encoder even in a first task."""

    @contextmanager
    def while_training(self, context: TaskContext) -> Iterator[None]:
        """An aligned head reads faint directions of its input, which dropout and SpecAugment would drown."""
        head = find_head(context.model)
        with ExitStack() as undo:
            for module in context.model.modules() if context.config.realign_head else ():
                # Many models keep a rate of their own, and call the function.
                rates = [name for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
                rates += ["p"] if isinstance(module, nn.Dropout) else []
                undo.enter_context(replaced(module, **dict.fromkeys(rates, 0.0)))
                # Speech encoders read theirs from the configuration, of which the model's own is the one to save.
                if hasattr(config := vars(module).get("config"), "apply_spec_augment") and head not in module.modules():
                    quiet = copy.copy(config)
                    quiet.apply_spec_augment, quiet.layerdrop = False, 0.0
                    undo.enter_context(replaced(module, config=quiet))
            yield


class ClassifierAlignment(Alignment):
    def __init__(self) -> None:
        self._earlier: LabelStatistics | None = None
        self._initial: Tensor | None = None
        self._latest: tuple[FeaturesAndLosses, LabelStatistics] | None = None

    def earlier(self, context: TaskContext) -> LabelStatistics:
        """Of the examples before this task, as the model saw them when it began."""
        if self._earlier is None:
            stored, width = context.statistics, find_head(context.model).in_features
            found = LabelStatistics.from_tensors(stored) if "means" in stored else LabelStatistics.empty(width)
            found = earlier_statistics(context, found.grown(len(context.examples.names)), _ids)
            # Rebuilt ones stand for more rows than they saw, and a label that corrections have emptied has none.
            is_current = "means" in stored and not len(context.withdrawn)
            self._earlier = found if is_current else found.recounted(earlier_counts(context))
        return self._earlier

    def replace_earlier(self, statistics: LabelStatistics) -> None:
        self._earlier = statistics

    def compensated(self, context: TaskContext, positions: list[int] | None = None) -> LabelStatistics:
        """`earlier`, as the trained model would see those examples."""
        if self._initial is None or not context.has_old:
            return self.earlier(context)
        before = self._initial if positions is None else self._initial[positions]
        return self.earlier(context).drift_compensated(before, context.trained_features(positions).features)

    def before_task(self, context: TaskContext) -> None:
        ids, new = label_ids(context), len(context.new)
        self._initial, self.previous_head = context.initial_features, head_values(context.model)
        # Replay examples were counted in their own task.
        self.seen = self.earlier(context).add(self._initial[:new], ids[:new])
        self.all_rows = float(self.seen.counts.sum())
        if context.config.realign_head:
            has_bias = find_head(context.model).bias is not None
            head = aligned_head(self.seen, context.args.seed, has_bias, TRAINING_HEAD_STEPS)
            set_head(context.model, context.examples.names, *(values / TRAINING_TEMPERATURE for values in head))
            # Examples of one label could only teach the encoder to always answer it, and a few exceptions by heart.
            most, second = functional.pad(ids.bincount(), (0, 1)).topk(2).values.tolist()
            context.needs_training &= second >= min(MIN_ROWS, most * MIN_SHARE)

    def finalize_model(self, context: TaskContext) -> None:
        model, positions, ids = context.model, context.head_positions, label_ids(context)
        statistics = self._statistics(context, positions)
        if context.config.realign_head:
            own_loss = (loss := context.head_loss()) and _with_real_examples(loss, ids)
            head = aligned_head(statistics, context.args.seed, find_head(model).bias is not None, gradient=own_loss)
        else:
            head = silenced(*head_values(model), statistics.counts > 0)
        set_head(model, context.examples.names, *head)
        # Replay selects by the errors of the head as it now is.
        found, head = context.trained_features(positions), head_values(model)
        parts = zip(found.features.split(CHUNK_ROWS), ids[positions or slice(None)].split(CHUNK_ROWS), strict=True)
        losses = (functional.cross_entropy(functional.linear(x, *head), y, reduction="none") for x, y in parts)
        found.losses = torch.cat(list(losses))

    def consolidate(self, context: TaskContext, state: State) -> None:
        state.statistics |= self._statistics(context, None).tensors() if len(context.new) else context.statistics

    def _statistics(self, context: TaskContext, positions: list[int] | None) -> LabelStatistics:
        """Of the old and the new examples, as the trained model sees them."""
        found = context.trained_features(positions)
        if self._latest is None or self._latest[0] is not found:
            new = [at for at in positions or range(len(context.new)) if at < len(context.new)]
            share, earlier = len(new) / len(context.new), self.compensated(context, positions)
            statistics = earlier.weighted(share).add(found.features[: len(new)], label_ids(context)[new])
            self._latest = found, statistics.weighted(1 / share)
        return self._latest[1]


def label_ids(context: TaskContext) -> Tensor:
    """Of the training examples."""
    return _ids(context.training)


def _ids(examples: Examples) -> Tensor:
    return examples.task_type.label_tensors(examples.targets, examples.names, {})["labels"]


def _with_real_examples(loss: HeadLoss, ids: Tensor) -> Gradient:
    """A loss may read an example's other columns, so each drawn feature borrows those of a real one of its label."""
    order, generator = ids.argsort(stable=True), torch.Generator().manual_seed(0)

    def gradient(logits: Tensor, labels: Tensor) -> Tensor:
        first, end = (torch.searchsorted(ids[order], labels, right=right) for right in (False, True))
        drawn = first + (torch.rand(len(labels), generator=generator) * (end - first)).long()
        return loss(logits, labels, order[drawn.clamp(max=len(ids) - 1)].where(end > first, -1))

    return gradient
