"""A task of a multi-label classifier or a regression, whose outputs do not compete with one another."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch, ListedInputs
from hf_incremental.data.sampling import sampled
from hf_incremental.head import find_head, head_values, set_head
from hf_incremental.strategies.alignment.refit import (
    WeightedFeatures,
    drawn_features,
    least_squares_head,
    logistic_head,
)
from hf_incremental.strategies.alignment.statistics import CHUNK_ROWS, LabelStatistics
from hf_incremental.strategies.distillation.losses import FeatureDistillation
from hf_incremental.strategies.pseudo_rehearsal.generation import random_rows
from hf_incremental.strategies.replay.buffer import beside, records_of
from hf_incremental.strategies.replay.candidates import FeaturesAndLosses
from hf_incremental.strategies.replay.schedule import replay_draws
from hf_incremental.tasks import Examples
from hf_incremental.trainer.head_task import FeatureTask
from hf_incremental.trainer.tuning import calibrate_batch_norms

RANDOM_ROWS = 256
MIN_SHOWING_ROWS = 5
POOLED = "pooled."
"""The start of the names of the statistics of all rows' features, whatever their labels."""
NEVER = -20.0
"""The logit of a label that has had no rows."""


class MultiOutputTask(FeatureTask):
    def _stand_ins(self) -> Examples:
        rows = super()._stand_ins()
        if not self.kind.has_labels:
            # A squared error has no gradient at the model's own prediction. One of 1 gives the Fisher information.
            rows.targets = [[value + 1 for value in target] for target in rows.targets]
        return rows

    def _ready(self) -> None:
        config, model = self.setting.config, self.model
        tensors = self.state.statistics if self.state else {}
        stored = {key.removeprefix(POOLED): value for key, value in tensors.items() if key.startswith(POOLED)}
        empty = LabelStatistics.empty(find_head(model).in_features).grown(1)
        self._pooled = LabelStatistics.from_tensors(stored) if stored else empty
        if self.setting.preparing:
            return
        if self.has_old and not (self._pooled.counts[0] or self.buffer.replayed):
            self._replay_random_rows()
        self._grow_head()
        if config.realign_head and not self.has_old:
            calibrate_batch_norms(model, self.new.rows)
        self._before, self._previous_head = self._read("Reading").features, head_values(model)
        # Where few real rows show an old label, the rows could only teach its absence.
        real = self.new.targets + [record["label"] for record in self.buffer.replayed if record["task"]]
        shown = Counter(label for target in real for label in self.kind.labels_of(target))
        rare = torch.tensor([shown[name] < MIN_SHOWING_ROWS for name in self.given.names])
        self._unshown = rare & self._is_old
        self._drawn = self._stand_in_examples()
        seen = self._with_task(self._pooled, self._before)
        distils = config.distill != "none" and (self.has_old or config.realign_head)
        self._distillation = FeatureDistillation(self._before, seen, model.device) if distils else None
        # A model without a state has had at least as many rows again.
        all_rows = float(seen.counts[0]) + len(self.new) * (self.has_old and not self._pooled.counts[0])
        self._distill_weight = config.distill_weight * self._feature_weight(all_rows)
        self._refit(self._before, self._drawn, seen)
        # Distillation has no unit, so it is brought to that of the loss.
        targets = self._targets(sampled(len(self.rows), CHUNK_ROWS))
        targets = torch.cat([targets.view(len(targets), -1), *([self._drawn.targets] if self._drawn else [])])
        spreads = (
            values.var(0, correction=0).mean() for values in (targets, self._previous(self._before[:CHUNK_ROWS]))
        )
        self._distill_weight *= float(max(spreads))

    def _replay_random_rows(self) -> None:
        """They count as task 0, and have what the model makes of them as their targets."""
        logging.getLogger(__name__).warning(
            "The model has had none of its old rows, so little protects what it knew. Measure that on evaluation "
            "rows, and run `prepare` first on any old rows that you still have."
        )
        if inputs := random_rows(self.model, self.setting.processor, RANDOM_ROWS, self.setting.args.seed):
            rows = self._as_predicted(Examples(self.kind, ListedInputs(inputs, self.new.rows.padding), [], []))
            self.buffer.replayed = records_of(rows, range(len(rows)))
            self.rows = self.new.then(beside(self.given, self.buffer.replayed))
            self.draws = replay_draws(len(self.new), len(rows))

    def _with_task(self, statistics: LabelStatistics, features: Tensor) -> LabelStatistics:
        return statistics.add(features[: len(self.new)], torch.zeros(len(self.new), dtype=torch.long))

    def _targets(self, positions: list[int]) -> Tensor:
        """For an old label that no row shows, the previous model's probability is the target."""
        targets = self.kind.tensor([self.rows.targets[at] for at in positions], self.given.names, {})
        if not self.kind.has_labels:
            return targets
        return torch.where(self._unshown, self._previous(self._before[positions]), targets)

    def _previous(self, features: Tensor) -> Tensor:
        outputs = functional.linear(features, *self._previous_head)
        return outputs.sigmoid() * self._is_old if self.kind.has_labels else outputs

    def _stand_in_examples(self) -> WeightedFeatures | None:
        """Features like those of the old rows, with what the previous head makes of them. One Gaussian is too coarse
        for labels, so they have it only for want of replay rows."""
        if not self._pooled.counts[0] or (self.kind.has_labels and self.buffer.replayed):
            return None
        features = drawn_features(self._pooled, self.setting.args.seed)
        return WeightedFeatures(
            features, self._previous(features), self._pooled.counts.expand(len(features)) / len(features)
        )

    def _refit(self, features: Tensor, drawn: WeightedFeatures | None, seen: LabelStatistics) -> None:
        # With nothing known of a regression's old rows, a free fit could undo all that its head knew.
        blind = self.has_old and not (drawn or self.kind.has_labels)
        if blind or not self.setting.config.realign_head or find_head(self.model).bias is None:
            return
        fresh = sampled(len(self.new), CHUNK_ROWS)
        positions = [*fresh, *range(len(self.new), len(self.rows))]
        weights = [len(self.new) / len(fresh)] * len(fresh) + [
            1.0 if drawn else record["weight"] for record in self.buffer.replayed
        ]
        rows = WeightedFeatures(
            features[positions], self._targets(positions).view(len(positions), -1), torch.tensor(weights)
        )
        fit = logistic_head if self.kind.has_labels else least_squares_head
        set_head(self.model, self.given.names, *fit(rows + drawn if drawn else rows, *head_values(self.model), seen))

    def terms(self, positions: list[int], inputs: Batch, loss_of: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
        with torch.autocast("cpu", enabled=False):
            inputs["labels"] = self._targets(positions).to(inputs["labels"], non_blocking=True)
        return super().terms(positions, inputs, loss_of)

    def _consolidate(self) -> tuple[dict[str, Tensor], FeaturesAndLosses | None]:
        counts = self._counts() if self.kind.has_labels else torch.ones(len(self.given.names))
        if not len(self.new):
            return (self.state.statistics if self.state else {"counts": counts}), None
        reading, pooled = self._read("Consolidating"), self._pooled
        if self.setting.preparing:
            return _tensors(counts, self._with_task(pooled, reading.features)), reading
        drawn = self._drawn
        if pooled.counts[0]:
            linear, shift = pooled.drift(self._before, reading.features)
            pooled = pooled.mapped(linear, shift)
            drawn = drawn and replace(drawn, features=drawn.features @ linear + shift)
        pooled = self._with_task(pooled, reading.features)
        self._refit(reading.features, drawn, pooled)
        if find_head(self.model).bias is not None:
            weight, bias = head_values(self.model)
            set_head(self.model, self.given.names, weight * (counts > 0)[:, None], bias.where(counts > 0, NEVER))
        return _tensors(counts, pooled), reading


def _tensors(counts: Tensor, pooled: LabelStatistics) -> dict[str, Tensor]:
    return {"counts": counts} | {POOLED + key: value for key, value in pooled.tensors().items()}
