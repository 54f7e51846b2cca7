"""One task of fine-tuning: what happens before the training loop, what is added to its loss, and what follows."""

import copy
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from hf_incremental.checkpoint.fingerprint import fingerprint
from hf_incremental.checkpoint.locate import learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, IncrementalConfig
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.heads.linear import (
    add_labels,
    features_of,
    find_head,
    fresh_outputs,
    head_names,
    head_values,
    set_head,
    silenced,
)
from hf_incremental.heads.realign import realigned_head
from hf_incremental.heads.stand_ins import stand_in_features
from hf_incremental.heads.statistics import LabelStatistics
from hf_incremental.protect.distillation import FeatureDistillation, LogitDistillation
from hf_incremental.protect.fisher import fisher_of
from hf_incremental.protect.importance import Importance
from hf_incremental.protect.shutoff import FisherShutoffCallback
from hf_incremental.replay.border_control import BorderControl
from hf_incremental.replay.buffer import ReplayBuffer
from hf_incremental.replay.default_mix import CoreAndBorder
from hf_incremental.replay.fdr import FractionalDataRetention
from hf_incremental.replay.schedule import replay_draws
from hf_incremental.replay.selection import RandomRows, Selection
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.labels import labels_after, model_labels, single_labels
from hf_incremental.trainer.row_sets import RowSet
from hf_incremental.trainer.setting import Setting

IMPORTANCE_ROWS = 256
MIN_OLD_SHARE = 0.1
MIN_STAND_IN_ROWS = 30
# A head that already fits the rows would leave the encoder no gradient to learn from.
TRAINING_TEMPERATURE = 2.0


class FinetuneTask:
    """Creating it readies the model for the training loop."""

    def __init__(self, model: Any, state: State | None, new: DatasetRows, setting: Setting) -> None:
        config = setting.config
        if state and state.settings["replay"] == "none" and config.replay == "auto" and not config.replay_per_label:
            # Whoever kept rows out of the checkpoint should not have to say so every month.
            config = replace(config, replay="none")
        self.model, self._state, self._setting = model, state, replace(setting, config=config)
        self._budget = config.replay_per_label or (
            state.settings["replay_per_label"] if state else DEFAULT_REPLAY_PER_LABEL
        )
        stored = state.replay if state and config.replay != "none" else None
        self._buffer = ReplayBuffer(_selection(config, self._budget, setting.args.seed), stored)
        labels = self._plan_labels(new)
        remembered = self._remembered(new)
        self._grow_head(labels)
        self.rows, self.labels = self._buffer.joined(model, new)
        self.digest = RowSet(new, single_labels(new, labels)).digest
        self.draws = len(self._buffer) if self._buffer.selection.appends else replay_draws(len(new), len(self._buffer))

        self._statistics = remembered.grown(model.config.num_labels)
        self._before = self._features(self.rows, "Reading")
        provisional = self._with_task(self._statistics, self._before)
        self.distillation = self._distillation(provisional)
        # What there is to keep, against what there is to learn. A first task keeps a little of the pretrained encoder.
        old_share = max(MIN_OLD_SHARE, 1 - len(new) / float(provisional.counts.sum()))
        self.distill_weight = config.distill_weight * (old_share if config.distill == "features" else 1)
        if config.realign_head:
            self._realign(provisional, TRAINING_TEMPERATURE)
        self.shutoff = self._shutoff()

    @property
    def needs_loop(self) -> bool:
        """Rows of one label hold no counter-example. All that they could teach the encoder is to always answer it."""
        return not self._setting.config.realign_head or len(self.labels.unique()) > 1

    @property
    def id(self) -> str:
        """Tells this task's intermediate checkpoints from those that another left in the same folder."""
        return f"{self._state.id if self._state else 'first'} {self.digest}"

    def _plan_labels(self, new: DatasetRows) -> list[str]:
        model = self.model
        known, learned = model_labels(model), set(learned_labels(model, self._state))
        if model.config.problem_type not in (None, "single_label_classification") or (learned and len(known) == 1):
            raise IncrementalError(
                f"Fine-tuning takes single-label classifiers, and this model's head is for "
                f"{model.config.problem_type or 'regression'}. The SSFN head learns such targets."
            )
        labels = labels_after(new, known, bool(learned))
        if len(labels) < 2:
            raise DataError(f"All rows have the label {labels[0]!r}, and a first task needs at least two labels.")
        self._old = torch.tensor([index for index, label in enumerate(known) if label in learned], dtype=torch.long)
        return labels

    def _grow_head(self, labels: list[str]) -> None:
        model, known = self.model, model_labels(self.model)
        if len(self._old):
            # Outputs that an earlier task silenced start afresh, like those that are added.
            old_weight, old_bias = (values[self._old] for values in head_values(model))
            weight, bias = fresh_outputs(old_weight, old_bias, len(labels))
            weight[self._old], bias[self._old] = old_weight, old_bias
            set_head(model, labels, weight, bias)
        elif labels[: len(known)] == known:
            add_labels(model, labels)
        else:
            weight = torch.randn(len(labels), find_head(model).in_features) * head_values(model)[0].std()
            set_head(model, labels, weight, torch.zeros(len(labels)))
        model.config.problem_type = "single_label_classification"

    def _remembered(self, new: DatasetRows) -> LabelStatistics:
        """The statistics of the old labels."""
        if self._state:
            return LabelStatistics.from_tensors(self._state.statistics)
        statistics = LabelStatistics.empty(find_head(self.model).in_features)
        if not len(self._old):
            return statistics
        logging.getLogger(__name__).warning(
            f"The model has no incremental state, so its {len(self._old):,} labels are kept from generated stand-ins. "
            "They can lose much to a new label of quite another kind: measure them on evaluation rows, and add any "
            "old rows that you still have to the task."
        )
        setting = self._setting
        with setting.autocast():
            found = stand_in_features(self.model, new, self._old, setting.args.seed, setting.progress("Recalling"))
        statistics = statistics.add(*found)
        # How many rows an old label had is unknown, so it counts as much as a new one.
        rows = max(len(new) / len(set(new.labels or ())), MIN_STAND_IN_ROWS)
        return statistics.weighted(rows * len(self._old) / len(found[1]))

    def _features(self, rows: Any, description: str) -> Tensor:
        with self._setting.autocast():
            features = features_of(self.model, rows, self._setting.progress(description))
        if not features.isfinite().all():
            raise IncrementalError(
                "The model's outputs on these rows are NaN or infinite. Check the rows, and lower the learning rate."
            )
        return features

    def _with_task(self, statistics: LabelStatistics, features: Tensor) -> LabelStatistics:
        """Add the new rows. Replay rows were counted in their own task."""
        new = len(self.rows.new)
        return statistics.add(features[:new], self.labels[:new])

    def _distillation(self, statistics: LabelStatistics) -> Callable[[list[int], Tensor], Tensor] | None:
        kind = self._setting.config.distill
        # A fresh head that only gradient descent trains cannot read features that are held at their pretrained scale.
        if kind == "features" and (len(self._old) or self._setting.config.realign_head):
            return FeatureDistillation(self._before, statistics, find_head(self.model).weight.device)
        if kind == "logits" and len(self._old):
            return LogitDistillation(self._before, find_head(self.model), self._old)
        return None

    def _realign(self, statistics: LabelStatistics, temperature: float = 1.0) -> None:
        weight, bias = realigned_head(statistics, self._setting.args.seed, find_head(self.model).bias is not None)
        set_head(self.model, model_labels(self.model), weight / temperature, bias / temperature)

    def _shutoff(self) -> FisherShutoffCallback | None:
        config = self._setting.config
        if config.protect != "shutoff" or not len(self._old):
            return None
        if not (self._state and self._state.importance):
            raise IncrementalError(
                "protect='shutoff' needs the importance that earlier tasks store, and this model has none. "
                "Use protect='auto' for this task."
            )
        exempt = head_names(self.model) if config.realign_head else set()
        importance = Importance(self._state.importance)
        kept = {name: importance[name] for name in importance if name not in exempt}
        return FisherShutoffCallback(self.model, kept, config.shutoff_share, config.shutoff_mode, config.alpha)

    def finish(self) -> State:
        """Consolidate the trained weights. The caller adds the task to the history."""
        config = self._setting.config
        after = self._features(self.rows, "Consolidating")
        statistics = self._statistics.carried(self._before, after) if len(self._old) else self._statistics
        statistics = self._with_task(statistics, after)
        if config.realign_head:
            self._realign(statistics)
        else:
            set_head(self.model, model_labels(self.model), *silenced(*head_values(self.model), statistics.counts > 0))
        # A copy, so that an interrupted `finish` can be run again.
        buffer = copy.copy(self._buffer)
        if config.replay != "none":
            buffer.keep(self.model, self.rows, self.labels, after, trim=config.replay_per_label is not None)
        return State(
            method="finetune",
            task="classification",
            labels=model_labels(self.model),
            settings=asdict(config) | {"replay_per_label": self._budget},
            tasks=self._state.tasks if self._state else [],
            fingerprint=fingerprint(self.model),
            importance={} if config.protect == "none" else self._importance().tensors,
            statistics=statistics.tensors(),
            replay=buffer.rows if len(buffer) else None,
        )

    def _importance(self) -> Importance:
        args = self._setting.args
        sample = torch.randperm(len(self.rows.new), generator=torch.Generator().manual_seed(args.seed))
        # Without a loss scale, float16 would round small gradients to zero.
        with nullcontext() if args.fp16 else self._setting.autocast():
            fisher = fisher_of(
                self.model,
                self.rows,
                self.labels,
                sample[:IMPORTANCE_ROWS].tolist(),
                args.per_device_train_batch_size,
                self._setting.progress("Weighing"),
            )
        return Importance(self._state.importance if self._state else {}).plus(fisher)


def _selection(config: IncrementalConfig, budget: int, seed: int) -> Selection:
    if config.replay == "fdr":
        return FractionalDataRetention(budget, config.fdr_fraction, seed)
    if config.replay == "border_control":
        return BorderControl(budget, config.border_top_k)
    return RandomRows(budget, seed) if config.replay == "random" else CoreAndBorder(budget, seed)
