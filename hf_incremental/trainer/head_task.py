"""A task of a model that ends in a head: its replay rows are mixed into the new rows' batches."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hf_incremental.checkpoint.locate import learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.data import Batch, DatasetInputs, ListedInputs
from hf_incremental.data.labels import has_labels, labels_after, model_labels
from hf_incremental.data.padding import Padding
from hf_incremental.data.sampling import sampled
from hf_incremental.errors import DataError
from hf_incremental.files.table import quoted
from hf_incremental.head import (
    add_labels,
    find_head,
    fresh_outputs,
    head_inputs,
    head_values,
    row_features,
    set_head,
)
from hf_incremental.strategies.pseudo_rehearsal.generation import random_rows
from hf_incremental.strategies.replay.schedule import replay_draws
from hf_incremental.tasks import Examples, TaskType
from hf_incremental.trainer.finetune import IMPORTANCE_ROWS, FinetuneTask
from hf_incremental.trainer.setting import Setting
from hf_incremental.trainer.tuning import steady_batch_norms, without_dropout

MIN_OLD_SHARE = 0.1


class HeadTask(FinetuneTask):
    """`rows` is None only for preparing a model without any."""

    def __init__(
        self, model: Any, kind: TaskType, state: State | None, rows: DatasetInputs | None, setting: Setting
    ) -> None:
        super().__init__(model, kind, state, setting)
        find_head(model)
        known, learned = model_labels(model), set(learned_labels(model, state))
        self.old = torch.tensor([index for index, label in enumerate(known) if label in learned], dtype=torch.long)
        """The outputs that have been learned."""
        self.has_old = bool(learned)
        if rows is None:
            given = Examples(kind, ListedInputs([], Padding.of(model, setting.processor)), [], known)
        elif setting.preparing and not has_labels(rows):
            given = self._as_predicted(Examples(kind, rows, [], known))
        else:
            targets = kind.targets(rows, known)
            given = Examples(kind, rows, targets, known)
            given.names = labels_after(rows, known, self.has_old, given.labels()) if kind.has_labels else known
        self._is_old = torch.isin(torch.arange(len(given.names)), self.old)
        self._check(given, learned)
        self.size = len(given)
        self._divide(given)
        replayed = len(self.buffer.replayed)
        self.draws = replayed if self.buffer.selection.appends else replay_draws(len(self.new), replayed)

    def _check(self, given: Examples, learned: set[str]) -> None:
        if self.setting.preparing and not learned:
            raise DataError("The model has learned nothing yet, so there is nothing to prepare. Teach it a task.")
        if self.setting.preparing and (unknown := given.labels() - learned):
            raise DataError(
                f"The rows have labels that the model has not learned: {quoted(sorted(unknown), 5)}. Its own are "
                f"{quoted(sorted(learned), 5)}. Prepare it on old rows only, with the labels spelled as it spells them."
            )

    def _as_predicted(self, rows: Examples) -> Examples:
        """The rows, with the model's own predictions as their targets."""
        with self.setting.autocast():
            return Examples(self.kind, rows.rows, rows.outcomes(self.model), model_labels(self.model))

    def _stand_ins(self) -> Examples:
        rows = self.new.only(sampled(len(self.new), IMPORTANCE_ROWS))
        if not len(rows):
            inputs = random_rows(self.model, self.setting.processor, IMPORTANCE_ROWS, self.setting.args.seed)
            rows = Examples(self.kind, ListedInputs(inputs, rows.rows.padding), [], rows.names)
        return self._as_predicted(rows)

    def _grow_head(self) -> None:
        model, known, labels = self.model, model_labels(self.model), self.given.names
        if len(self.old):
            # Outputs that an earlier task silenced start afresh, like those that are added.
            old_weight, old_bias = (values[self.old] for values in head_values(model))
            weight, bias = fresh_outputs(old_weight, old_bias, len(labels))
            weight[self.old], bias[self.old] = old_weight, old_bias
            set_head(model, labels, weight, bias)
        elif labels[: len(known)] == known:
            add_labels(model, labels)
        else:
            generator = torch.Generator().manual_seed(self.setting.args.seed)
            weight = torch.randn(len(labels), find_head(model).in_features, generator=generator)
            set_head(model, labels, weight * head_values(model)[0].std(), torch.zeros(len(labels)))
        if self.kind.problem_type:
            model.config.problem_type = self.kind.problem_type

    def _counts(self) -> Tensor:
        """For each output, the rows that have had its label. One that was learned elsewhere counts at least 1."""
        counts = torch.zeros(len(self.given.names))
        earlier = self.state.statistics.get("counts", counts) if self.state else counts
        counts[: len(earlier)] = earlier
        counts[self.old] = counts[self.old].clamp(min=1)
        ids = {name: index for index, name in enumerate(self.given.names)}
        found = [ids[label] for target in self.new.targets for label in self.kind.labels_of(target)]
        return counts + torch.tensor(found, dtype=torch.long).bincount(minlength=len(counts))

    def _feature_weight(self, all_rows: float) -> float:
        """What there is to keep, against what there is to learn. A first task keeps a little of the encoder."""
        return max(MIN_OLD_SHARE, 1 - len(self.new) / all_rows)

    @contextmanager
    def training(self) -> Iterator[None]:
        with steady_batch_norms(self.model) if self.has_old or self.setting.config.realign_head else nullcontext():
            yield

    def amount(self, batch: Batch) -> Tensor | int:
        return len(batch["labels"])

    @abstractmethod
    def terms(self, positions: list[int], inputs: Batch, loss_of: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
        """The trainer's own loss on `inputs`, which may be amended first, and the penalty to add to it."""


class FeatureTask(HeadTask):
    """A task whose rows each have one vector of features, which distillation holds."""

    _distillation: Callable[[list[int], Tensor], Tensor] | None
    _distill_weight: float

    @contextmanager
    def training(self) -> Iterator[None]:
        with super().training(), without_dropout(self.model) if self.setting.config.realign_head else nullcontext():
            yield

    def terms(self, positions: list[int], inputs: Batch, loss_of: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
        with head_inputs(self.model) as seen:
            loss = loss_of()
        if not self._distillation:
            return loss, None
        with torch.autocast(loss.device.type, enabled=False):
            return loss, self._distill_weight * self._distillation(positions, row_features(self.model, seen[0], inputs))
