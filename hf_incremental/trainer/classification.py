"""A task of a single-label classifier, whose head is refitted from statistics of all its labels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.errors import DataError
from hf_incremental.head import (
    find_head,
    head_names,
    head_values,
    set_head,
    silenced,
)
from hf_incremental.strategies.alignment.softmax import STEPS, aligned_head
from hf_incremental.strategies.alignment.statistics import CHUNK_ROWS, LabelStatistics
from hf_incremental.strategies.distillation.losses import FeatureDistillation, LogitDistillation
from hf_incremental.strategies.replay.buffer import beside
from hf_incremental.strategies.replay.candidates import FeaturesAndLosses, errors_of
from hf_incremental.strategies.replay.schedule import replay_draws
from hf_incremental.tasks import Examples
from hf_incremental.trainer.head_task import FeatureTask
from hf_incremental.trainer.stateless import Recall
from hf_incremental.trainer.tuning import calibrate_batch_norms

# A head that already fits the rows would leave the encoder no gradient to learn from.
TRAINING_TEMPERATURE = 2.0
# That head is replaced after training, and need not be fitted as well.
TRAINING_HEAD_STEPS = 50


class ClassificationTask(FeatureTask):
    def _check(self, given: Examples, learned: set[str]) -> None:
        super()._check(given, learned)
        if len(given.names) < 2:
            raise DataError(f"All rows have the label {given.names[0]!r}, and a first task needs at least two labels.")

    def _divide(self, given: Examples) -> None:
        super()._divide(given)
        args, stored = self.setting.args, len(self.buffer.replayed)
        if self.buffer.selection.appends or not stored:
            return
        draws = replay_draws(len(self.new), stored)
        epochs = args.num_train_epochs
        if args.max_steps > 0:
            epochs = args.max_steps * self.setting.step_rows / (len(self.new) + draws)
        # Rows that no step would draw need not be read either.
        self.buffer.rest_all_but(draws * max(2, math.ceil(epochs)), given.labels(), args.seed + self.number)
        self.rows = self.new.then(beside(given, self.buffer.replayed))

    def _ready(self) -> None:
        config = self.setting.config
        self._ids = self.kind.tensor(self.rows.targets, self.given.names, {})
        stored = self.state.statistics if self.state else {}
        width = find_head(self.model).in_features
        statistics = LabelStatistics.from_tensors(stored) if "means" in stored else LabelStatistics.empty(width)
        self._recall = Recall(self.model, stored, self.new, self._ids[: len(self.new)], self.setting)
        self._statistics = statistics = self._recall.start(statistics.grown(len(self.given.names)), self.old)
        if self.setting.preparing:
            return
        self._grow_head()
        if config.realign_head and not self.has_old:
            calibrate_batch_norms(self.model, self.new.rows)
        self._before = self._read("Reading").features
        provisional = self._with_task(statistics, self._before)
        self._distillation = self._distillation_from(provisional)
        share = self._feature_weight(float(provisional.counts.sum())) if config.distill == "features" else 1
        self._distill_weight = config.distill_weight * share
        if config.realign_head:
            self._realign(provisional, TRAINING_TEMPERATURE, TRAINING_HEAD_STEPS)
        # Rows of one label hold no counter-example. All that they could teach the encoder is to always answer it.
        # Beside a veto, replay rows do not count: what they add is less than what training costs the recalled labels.
        contrasted = self._ids[: len(self.new)] if self._recall.has_veto else self._ids
        self.needs_loop = not config.realign_head or len(contrasted.unique()) > 1

    def _exempt(self) -> set[str]:
        return head_names(self.model) if self.setting.config.realign_head else set()

    def _with_task(self, statistics: LabelStatistics, features: Tensor) -> LabelStatistics:
        """Add the new rows. Replay rows were counted in their own task."""
        return statistics.add(features[: len(self.new)], self._ids[: len(self.new)])

    def _distillation_from(self, statistics: LabelStatistics) -> Callable[[list[int], Tensor], Tensor] | None:
        kind = self.setting.config.distill
        # A fresh head that only gradient descent trains cannot read features that are held at their pretrained scale.
        if kind == "features" and (self.has_old or self.setting.config.realign_head):
            return FeatureDistillation(self._before, statistics, find_head(self.model).weight.device)
        if kind == "logits" and self.has_old:
            return LogitDistillation(self._before, find_head(self.model), self.old)
        return None

    def _realign(self, statistics: LabelStatistics, temperature: float = 1.0, steps: int = STEPS) -> None:
        has_bias = find_head(self.model).bias is not None
        weight, bias = aligned_head(statistics, self.setting.args.seed, has_bias, steps)
        set_head(self.model, self.given.names, weight / temperature, bias / temperature)

    def _consolidate(self) -> tuple[dict[str, Tensor], FeaturesAndLosses | None]:
        if not len(self.new):
            return (self.state.statistics if self.state else {}), None
        earlier = self._recall.cleared(self._statistics)
        reading = self._read("Consolidating")
        after, new = reading.features, reading.features[: len(self.new)]
        if self.setting.preparing:
            return self._with_task(earlier, after).tensors() | self._recall.finish(earlier, new), reading
        earlier = earlier.drift_compensated(self._before, after) if self.has_old else earlier
        statistics = self._with_task(earlier, after)
        if self.setting.config.realign_head:
            self._realign(statistics)
        else:
            set_head(self.model, self.given.names, *silenced(*head_values(self.model), statistics.counts > 0))
        # The errors are those of the head as it now is.
        head, parts = head_values(self.model), zip(after.split(CHUNK_ROWS), self._ids.split(CHUNK_ROWS), strict=True)
        losses = torch.cat([self.kind.losses(functional.linear(part, *head), ids) for part, ids in parts])
        stored = statistics.tensors() | self._recall.finish(earlier, new)
        return stored, FeaturesAndLosses(after, errors_of(losses, one_label=True))
