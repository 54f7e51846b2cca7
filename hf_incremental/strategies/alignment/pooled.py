"""Alignment for a multi-label classifier or a regression, whose outputs do not compete with one another."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data.sampling import sampled
from hf_incremental.head import find_head, head_values, set_head
from hf_incremental.state import State
from hf_incremental.strategies.alignment.earlier import earlier_statistics
from hf_incremental.strategies.alignment.refit import (
    WeightedFeatures,
    descended_head,
    drawn_features,
)
from hf_incremental.strategies.alignment.softmax import folded
from hf_incremental.strategies.alignment.statistics import CHUNK_ROWS, POOLED, LabelStatistics
from hf_incremental.strategies.alignment.strategy import Alignment
from hf_incremental.strategies.context import HeadLoss, TaskContext

NEVER = -20.0
"""The logit of a label that has had no examples."""


class PooledAlignment(Alignment, ABC):
    """The checkpoint holds one Gaussian of all examples' features."""

    _initial: Tensor | None = None
    _earlier: LabelStatistics | None = None

    @abstractmethod
    def _previous(self, context: TaskContext, features: Tensor) -> Tensor:
        """What the previous head makes of these, as targets."""

    @abstractmethod
    def _fit(
        self, context: TaskContext, examples: WeightedFeatures, seen: LabelStatistics
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _start(self, context: TaskContext) -> None:
        """Set the head that training begins with."""

    @abstractmethod
    def _counts(self, context: TaskContext) -> Tensor: ...

    def _draws_features(self, context: TaskContext) -> bool:
        return True

    def _reweighted(self, context: TaskContext, examples: WeightedFeatures) -> WeightedFeatures:
        """For a fit that no loss of the user's has a say in."""
        return examples

    def _stored(self, context: TaskContext) -> LabelStatistics:
        if self._earlier is None:
            found = {key.removeprefix(POOLED): one for key, one in context.statistics.items() if key.startswith(POOLED)}
            empty = LabelStatistics.empty(find_head(context.model).in_features).grown(1)
            stored = LabelStatistics.from_tensors(found) if found else empty
            self._earlier = earlier_statistics(context, stored, lambda rows: torch.zeros(len(rows), dtype=torch.long))
            # Statistics from `prepare` include inputs that have since been screened out.
            if (
                context.pseudo_labelled
                and context.has_unlabeled
                and (context.ledger.is_blank or not self._earlier.counts[0])
            ):
                old = context.examples.from_records(context.pseudo_labelled)
                self._earlier = _plus(empty, old.features_and_losses(context.inference, "Computing features").features)
        return self._earlier

    def _targets(self, context: TaskContext, positions: list[int]) -> Tensor:
        targets = [context.training.targets[at] for at in positions]
        return context.task_type.label_tensors(targets, context.examples.names, {})["labels"].view(len(targets), -1)

    def before_task(self, context: TaskContext) -> None:
        stored, new = self._stored(context), len(context.new)
        self._initial, self.previous_head = context.initial_features, head_values(context.model)
        self._drawn = None
        if stored.counts[0] and self._draws_features(context):
            features = drawn_features(stored, context.args.seed)
            weights = stored.counts.expand(len(features)) / len(features)
            targets = self._previous(context, features)
            self._drawn = WeightedFeatures(features, targets, weights, torch.ones_like(targets))
        self.seen = _plus(stored, self._initial[:new])
        # A model without a state has had at least as many examples again.
        self.all_rows = float(self.seen.counts[0]) + new * (context.has_old and not stored.counts[0])
        self._start(context)
        targets = self._targets(context, sampled(len(context.training), CHUNK_ROWS))
        targets = torch.cat([targets, self._drawn.targets]) if self._drawn else targets
        spreads = (
            one.var(0, correction=0).mean() for one in (targets, self._previous(context, self._initial[:CHUNK_ROWS]))
        )
        self.loss_unit = float(max(spreads))

    def _examples(
        self, context: TaskContext, positions: list[int], features: Tensor, weights: Tensor
    ) -> WeightedFeatures:
        targets = self._targets(context, positions)
        return WeightedFeatures(features, targets, weights, torch.ones_like(targets))

    def _set_head(self, context: TaskContext, weight: Tensor, bias: Tensor, seen: LabelStatistics) -> None:
        has_bias = find_head(context.model).bias is not None
        set_head(context.model, context.examples.names, *((weight, bias) if has_bias else folded(weight, bias, seen)))

    def finalize_model(self, context: TaskContext) -> None:
        positions = context.head_positions or list(range(len(context.training)))
        statistics, matrix, shift = self._statistics(context, positions)
        drawn = self._drawn and replace(self._drawn, features=self._drawn.features @ matrix + shift)
        features = context.trained_features(positions).features
        self._refit(context, positions, features, drawn, statistics, context.head_loss())
        (weight, bias), learned = head_values(context.model), self._counts(context) > 0
        self._set_head(context, weight * learned[:, None], bias.where(learned, NEVER), statistics)

    def consolidate(self, context: TaskContext, state: State) -> None:
        state.statistics |= context.statistics | {"counts": self._counts(context)}
        if len(context.new):
            statistics = self._statistics(context, list(range(len(context.training))))[0]
            state.statistics |= {POOLED + key: value for key, value in statistics.tensors().items()}

    def _statistics(self, context: TaskContext, positions: list[int]) -> tuple[LabelStatistics, Tensor, Tensor]:
        """Of the old and the new examples as the trained model sees them, and the drift that led there."""
        stored, features = self._stored(context), context.trained_features(positions).features
        drift = torch.eye(features.shape[1]), torch.zeros(features.shape[1])
        if self._initial is not None and stored.counts[0]:
            drift = stored.drift(self._initial[positions], features)
        return _plus(stored.mapped(*drift), features[: sum(at < len(context.new) for at in positions)]), *drift

    def _refit(
        self,
        context: TaskContext,
        positions: list[int],
        features: Tensor,
        drawn: WeightedFeatures | None,
        seen: LabelStatistics,
        own_loss: HeadLoss | None = None,
    ) -> None:
        """`features` are those of the training examples at `positions`."""
        if not context.config.realign_head:
            return
        count, new = sum(at < len(context.new) for at in positions), len(context.new)
        fresh = sampled(count, CHUNK_ROWS)
        places = [*fresh, *range(count, len(positions))]
        stored = [1.0 if drawn else context.replayed[at - new]["weight"] for at in positions[count:]]
        weights, used = torch.tensor([new / len(fresh)] * len(fresh) + stored), [positions[at] for at in places]
        examples = self._examples(context, used, features[places], weights)
        examples = examples + drawn if drawn else examples
        head = self._fit(context, examples if own_loss else self._reweighted(context, examples), seen)
        origins = functional.pad(torch.tensor(used), (0, len(examples.weights) - len(used)), value=-1)
        self._set_head(context, *(descended_head(examples, origins, *head, seen, own_loss) if own_loss else head), seen)


def _plus(statistics: LabelStatistics, features: Tensor) -> LabelStatistics:
    return statistics.add(features, torch.zeros(len(features), dtype=torch.long))
