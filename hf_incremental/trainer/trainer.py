"""The drop-in replacement for `Trainer`."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, set_seed
from transformers.trainer_utils import TrainOutput, speed_metrics

from hf_incremental.checkpoint.locate import MARK, UNFINISHED, attach, attached, find_state, learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.config import IncrementalConfig
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.heads.linear import head_inputs, note_untrained, row_features
from hf_incremental.replay.schedule import MixedEpochs
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.encoding import cut_note
from hf_incremental.rows.labels import has_labels, model_labels
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.tasks import task_type
from hf_incremental.trainer.closed_form import learn_in_closed_form
from hf_incremental.trainer.finetune import FinetuneTask
from hf_incremental.trainer.loaders import POSITIONS, loader
from hf_incremental.trainer.publishing import Publishing
from hf_incremental.trainer.retention import Retention
from hf_incremental.trainer.safety import FiniteLoss, Optimizers, Snapshot, check_resumable
from hf_incremental.trainer.setting import Setting
from hf_incremental.trainer.tuning import quickest_attention, without_dropout

logger = logging.getLogger(__name__)


class IncrementalTrainer(Publishing, Trainer):
    """A `Trainer` whose every `train()` is one task: it learns `train_dataset` and keeps what the model knew.

    It takes all of `Trainer`'s arguments, and two more. `incremental` holds the settings. `incremental_state` names
    where the state is, if not with the model: a folder, a Hub id with an optional "@revision", or "none".
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any
    _snapshot: Snapshot
    model_init: Any
    compute_loss: Any

    def __init__(
        self,
        *args: Any,
        incremental: IncrementalConfig | None = None,
        incremental_state: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_unsupported()
        self.incremental = incremental or IncrementalConfig()
        self._state_source = incremental_state
        attach(self.model, find_state(self.model, incremental_state))
        if not learned_labels(self.model, attached(self.model)) and self.model.config.id2label:
            # `evaluate` would leave a trace that, on a head without a bias, looks like training.
            note_untrained(self.model, model_labels(self.model))
        # A classifier's `forward(**kwargs)` does not divide by `num_items_in_batch`, as `Trainer` assumes it does.
        self.model_accepts_loss_kwargs = False
        self._task: FinetuneTask | None = None
        self._request: tuple[int, IncrementalConfig] | None = None
        self._deferred_saves: set[Path] = set()
        self._optimizers: Optimizers | None = None

    @property
    def history(self) -> list[dict[str, Any]]:
        """One entry for each task that the model has learned, as in the manifest."""
        state = attached(self.model)
        return state.tasks if state else []

    def _refuse_unsupported(self) -> None:
        if self.args.world_size > 1 or self.args.n_gpu > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise IncrementalError(
                "IncrementalTrainer runs as one process on one device, without DeepSpeed or FSDP. "
                "On a machine with several GPUs, pick one with CUDA_VISIBLE_DEVICES."
            )
        if hasattr(self.model, "peft_config") or not hasattr(self.model, "save_pretrained"):
            raise IncrementalError(
                f"Expected a Transformers model without adapters, got {type(self.model).__name__}. "
                "A PEFT model becomes one through `merge_and_unload()`."
            )

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Learn one task. If that fails, the model is as it was before."""
        if self.model_init is not None:
            set_seed(self.args.seed)
            self.model = self.call_model_init(trial).to(self.args.device)
            attach(self.model, find_state(self.model, self._state_source))
            self._task = None
        start = time.time()
        if isinstance(self.model, SSFNModel):
            return self._without_steps(self._record(*learn_in_closed_form(self.model, *self._begin())), start)
        if self._task and self._request != (id(self.train_dataset), self.incremental):
            # The task that was interrupted is not the one that is now asked for.
            self._snapshot.restore()
            self._task = None
        if self._task is None:
            self._snapshot, self._request = Snapshot(self.model), (id(self.train_dataset), replace(self.incremental))
        with self._undone_on_failure():
            self._task = self._task or FinetuneTask(self.model, *self._begin())
            setattr(self.model.config, MARK, f"{UNFINISHED} {self._task.id}")
            check_resumable(resume_from_checkpoint, self.args.output_dir, self.model)
            if not self._task.needs_loop:
                return self._without_steps(self._finish(), start)
            with quickest_attention(self.model, self.args.bf16, self._task.rows.lengths.max()):
                with self._training():
                    output = super().train(resume_from_checkpoint, trial, *args, **kwargs)
                output.metrics.update(self._finish())
        while self._deferred_saves:
            self.save_model(self._deferred_saves.pop())
        return output

    def _without_steps(self, accuracies: dict[str, float], start: float) -> TrainOutput:
        metrics = speed_metrics("train", start, self.history[-1]["rows"]) | accuracies
        self.log(dict(metrics))
        return TrainOutput(0, 0.0, metrics)

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # An interrupted task stays open, for `train` to go on with or `save_model` to consolidate.
            if self._task is None or not isinstance(error, KeyboardInterrupt):
                self._snapshot.restore()
                self._task = None
            raise

    def _begin(self) -> tuple[State | None, DatasetRows, Setting]:
        """What both methods do first."""
        if self.train_dataset is None:
            raise DataError("There is nothing to learn. Pass the rows as `train_dataset`.")
        model, state = self.model, find_state(self.model)
        setting = Setting(self.incremental, self.args, self.accelerator.autocast)
        new = self._rows(self.train_dataset)
        parts = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        evaluation = [self._rows(part) for part in parts if part is not None]
        self._retention = Retention(model, state, new, evaluation, setting)
        if unused := self.incremental.unused(ssfn=isinstance(model, SSFNModel)):
            logger.warning(f"With this method and `protect`, these settings have no effect: {', '.join(unused)}.")
        for note in cut_note(new.cut):
            logger.warning(note)
        return state, new, setting

    def _record(self, state: State, record: dict[str, Any]) -> dict[str, float]:
        """Enter a task in the history, and return its accuracies as metrics."""
        record = record | {"world_size": self.args.world_size, "replay_rows": len(state.replay or ())}
        record |= self._retention.result(state)
        attach(self.model, replace(state, tasks=[*state.tasks, record]))
        del self._retention
        return {name: value for name, value in record["evaluation"].items() if "accuracy" in name}

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Fit the trainer and the model for the task's loop, and restore both afterwards."""
        assert self._task
        if self._optimizers and self.optimizer is self._optimizers.spent:
            self._optimizers.rewind(self)
        else:
            self._optimizers = Optimizers(self)
        if self.lr_scheduler and self._task.draws and self.args.max_steps < 0:
            logger.warning(
                f"Replay adds {self._task.draws:,} rows to each epoch. Your own scheduler must allow for them."
            )
        self._finite = FiniteLoss()
        callbacks = [self._finite, *filter(None, [self._task.shutoff])]
        model_init, self.model_init, self.model_wrapped = self.model_init, None, self.model
        with ExitStack() as undo:
            for callback in callbacks:
                self.add_callback(callback)
                undo.callback(self.remove_callback, callback)
            if self._task.shutoff:
                undo.callback(self._task.shutoff.detach)
            if self.incremental.realign_head:
                undo.enter_context(without_dropout(self.model))
            # On the instance, so that the task's terms also reach a subclass's own `compute_loss`.
            self.compute_loss = partial(self._task_loss, self.compute_loss)
            try:
                yield
            finally:
                del self.compute_loss
                self.model_init, self.is_in_train, self._optimizers.spent = model_init, False, self.optimizer
                self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    def _finish(self) -> dict[str, float]:
        assert self._task
        metrics = self._record(self._task.finish(), {"rows": len(self._task.rows.new), "digest": self._task.digest})
        self._task = None
        del self._snapshot
        return metrics

    def _task_loss(self, compute_loss: Any, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if POSITIONS not in inputs:
            return compute_loss(model, inputs, *args, **kwargs)
        assert self._task
        positions = inputs.pop(POSITIONS)
        with head_inputs(self.model) as seen:
            loss = compute_loss(model, inputs, *args, **kwargs)
        # `Trainer` averages over a step's batches. Weighing them by their rows makes that one large batch's mean.
        share = len(positions) / self._step_rows
        scaled = (
            self.compute_loss_func is not None if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga
        )
        if not scaled:
            share *= self.current_gradient_accumulation_steps
            loss = loss * share
        if self._task.distillation:
            with torch.autocast(loss.device.type, enabled=False):
                penalty = self._task.distillation(positions, row_features(self.model, seen[0], inputs))
            loss = loss + self._task.distill_weight * share * penalty
        self._finite.watch(loss.detach())
        return loss

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._step_rows = sum(len(batch.get(POSITIONS, ())) for batch in batches)
        if not self._step_rows:
            raise IncrementalError("Replay needs IncrementalTrainer's own `get_train_dataloader`. Do not override it.")
        return batches, items

    def _rows(self, dataset: Any) -> DatasetRows:
        keep_columns = not self.args.remove_unused_columns
        return DatasetRows(dataset, self.model, self.processing_class, self.data_collator, keep_columns)

    def get_train_dataloader(self) -> DataLoader[int]:
        task, args = self._task, self.args
        if task is None:
            return self.get_test_dataloader(self.train_dataset)
        step_rows = self._train_batch_size * args.gradient_accumulation_steps
        seed = (args.seed if args.data_seed is None else args.data_seed) + len(self.history)
        order = MixedEpochs(
            task.rows.lengths, len(task.rows.new), task.draws, args.train_sampling_strategy, step_rows, seed
        )
        if args.dataloader_drop_last and len(order) < self._train_batch_size:
            raise DataError(f"`dataloader_drop_last` leaves nothing of {len(order)} rows. Lower the batch size.")
        return self.accelerator.prepare(loader(task.rows, task.labels, args, self._train_batch_size, order))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[int]:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[int]:
        rows = self._rows(test_dataset)
        labels = None
        if has_labels(rows):
            kind, names = task_type(self.model), model_labels(self.model)
            targets = kind.targets(rows, names)
            labels = kind.tensor(targets, names)
            if unknown := {label for target in targets for label in kind.labels_of(target)}.difference(names):
                logger.warning(f"The model lacks the labels {quoted(sorted(unknown))}, and the loss leaves them out.")
        return self.accelerator.prepare(loader(rows, labels, self.args, self.args.eval_batch_size))
