"""The drop-in replacement for `Trainer`."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, set_seed
from transformers.trainer_utils import TrainOutput

from hf_incremental.checkpoint.locate import MARK, UNFINISHED, attach, attached, find_state
from hf_incremental.checkpoint.save import save_checkpoint, write_model
from hf_incremental.checkpoint.state import State
from hf_incremental.config import IncrementalConfig
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.heads.linear import head_inputs, row_features
from hf_incremental.replay.schedule import MixedEpochs
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.encoding import cut_note
from hf_incremental.rows.labels import model_labels, single_labels
from hf_incremental.trainer.finetune import FinetuneTask, learned_labels
from hf_incremental.trainer.loaders import POSITIONS, loader
from hf_incremental.trainer.retention import Retention
from hf_incremental.trainer.safety import FiniteLoss, Optimizers, Snapshot
from hf_incremental.trainer.setting import Setting
from hf_incremental.trainer.tuning import quickest_attention, without_dropout

logger = logging.getLogger("hf_incremental")
IGNORED_LABEL = -100


class IncrementalTrainer(Trainer):
    """A `Trainer` whose every `train()` is one task: it learns `train_dataset` and keeps what the model knew.

    It takes all of `Trainer`'s arguments, and two more. `incremental` holds the settings. `incremental_state` names
    where the state is, if not with the model: a folder, a Hub id with an optional "@revision", or "none".
    """

    model: Any
    optimizer: Any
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
        # A classifier's `forward(**kwargs)` does not divide by `num_items_in_batch`, as `Trainer` assumes it does.
        self.model_accepts_loss_kwargs = False
        self._task: FinetuneTask | None = None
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

    def train(self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, **kwargs: Any) -> TrainOutput:
        """Learn one task. If that fails, the model is as it was before."""
        if self.model_init is not None:
            set_seed(self.args.seed)
            self.model = self.call_model_init(trial).to(self.args.device)
            attach(self.model, find_state(self.model, self._state_source))
            self._task = None
        if self._task is None:
            self._snapshot = Snapshot(self.model)
        with self._undone_on_failure():
            if self._task is None:
                self._begin()
            with quickest_attention(self.model, self.args.bf16, self._task.rows.lengths.max()):
                with self._training():
                    output = super().train(resume_from_checkpoint, trial, **kwargs)
                output.metrics.update(self._finish())
        return output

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

    def _begin(self) -> None:
        if self.train_dataset is None:
            raise DataError("There is nothing to learn. Pass the rows as `train_dataset`.")
        model, state = self.model, find_state(self.model)
        setting = Setting(self.incremental, self.args, self.accelerator.autocast)
        new = self._rows(self.train_dataset)
        parts = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        evaluation = [self._rows(part) for part in parts if part is not None]
        self._old_labels = learned_labels(model, state)
        self._retention = Retention(model, state, self._old_labels, new, evaluation, setting)
        self._task = FinetuneTask(model, state, new, setting)
        setattr(model.config, MARK, UNFINISHED)
        for note in self._task.notes + cut_note(new.cut):
            logger.warning(note)

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Fit the trainer and the model for the task's loop, and restore both afterwards."""
        assert self._task
        if self._optimizers and self.optimizer is self._optimizers.spent:
            self._optimizers.rewind(self)
        else:
            self._optimizers = Optimizers(self)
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
        """Consolidate, and return the accuracies as metrics."""
        assert self._task
        state: State = self._task.finish()
        accuracy = self._retention.result()
        old = set(self._old_labels)
        record = {
            "rows": len(self._task.rows.new),
            "world_size": self.args.world_size,
            "labels_added": [label for label in learned_labels(self.model, state) if label not in old],
            "replay_rows": 0 if state.replay is None else len(state.replay),
            "evaluation": accuracy,
        }
        attach(self.model, replace(state, tasks=[*state.tasks, record]))
        self._task = None
        del self._snapshot, self._retention
        return {name: value for name, value in accuracy.items() if "accuracy" in name}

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
            loss = loss + self.incremental.distill_weight * share * penalty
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
        return self.accelerator.prepare(loader(task.rows, task.labels, args, self._train_batch_size, order))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[int]:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[int]:
        rows = self._rows(test_dataset)
        labels: Tensor | None = None
        if any(label is not None for label in rows.labels or ()):
            ids = {name: index for index, name in enumerate(model_labels(self.model))}
            labels = torch.tensor([ids.get(name, IGNORED_LABEL) for name in single_labels(rows, list(ids))])
            if unknown := int((labels == IGNORED_LABEL).sum()):
                logger.warning(f"{unknown:,} rows have labels that the model lacks. They get the id {IGNORED_LABEL}.")
        return self.accelerator.prepare(loader(rows, labels, self.args, self.args.eval_batch_size))

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Save the model, its processor and its incremental state, whole or not at all."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if self.is_in_train:
            write_model(self.model, processor, folder, resumable=True)
            return
        if self._task:
            self._finish()
        save_checkpoint(self.model, processor, folder)

    def init_hf_repo(self, token: str | None = None) -> None:
        self.push_to_hub()

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        """Refused, because `Trainer` would upload the replay rows to a public repository."""
        raise IncrementalError(
            "IncrementalTrainer does not push to the Hub, because a checkpoint holds raw replay rows. Call "
            "`save_model`, and upload that folder to a private repository."
        )
