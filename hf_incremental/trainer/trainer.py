"""The drop-in replacement for `Trainer`."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import Trainer, set_seed
from transformers.trainer_utils import TrainOutput, speed_metrics

from hf_incremental.backend.distributed import distributed_context, from_main
from hf_incremental.checkpoint.layout import STATE_ID
from hf_incremental.checkpoint.locate import UNFINISHED, attach, attached, find_state, learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.checkpoint.wrapping import record_in_adapter
from hf_incremental.config import IncrementalConfig
from hf_incremental.data.encoding import cut_note
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.evaluation.history import abridged, metrics_of
from hf_incremental.evaluation.retention import Retention
from hf_incremental.head import note_untrained
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.tasks import Examples, task_type
from hf_incremental.trainer.agreement import check_same_task, same_result, same_weights
from hf_incremental.trainer.closed_form import learn_in_closed_form
from hf_incremental.trainer.evaluation import Evaluating
from hf_incremental.trainer.finetune import FinetuneTask
from hf_incremental.trainer.loaders import Loading
from hf_incremental.trainer.loop import Loop
from hf_incremental.trainer.publishing import Publishing
from hf_incremental.trainer.safety import Optimizers, Snapshot, check_resumable
from hf_incremental.trainer.setting import Setting
from hf_incremental.trainer.starting import dataset_rows, evaluation_rows, new_task
from hf_incremental.trainer.steering import Steering
from hf_incremental.trainer.wrappers import refuse_unsupported_wrappers

logger = logging.getLogger(__name__)


class IncrementalTrainerMixin(Publishing, Loading, Evaluating):
    """Makes every `train()` of a `Trainer` subclass one task: it learns `train_dataset` and keeps what the model knew.

    List it before that class. It takes all of that class's arguments, and two more. `incremental` holds the settings.
    `incremental_state` names where the state is, if not with the model: a folder, a Hub id with an optional
    "@revision", or "none".
    """

    accelerator: Any
    optimizer: Any
    model_init: Any
    call_model_init: Any
    log: Any
    is_fsdp_enabled: bool
    _snapshot: Snapshot

    def __init__(
        self,
        *args: Any,
        incremental: IncrementalConfig | None = None,
        incremental_state: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.incremental = incremental or IncrementalConfig()
        self._state_source = incremental_state
        self._task: FinetuneTask | None = None
        self._request: tuple[int, IncrementalConfig] | None = None
        self._deferred_saves: set[Path] = set()
        self._optimizers: Optimizers | None = None
        super().__init__(*args, **kwargs)
        self._refuse_unsupported()
        if self.is_fsdp_enabled:
            # Only the training loop shards the model. `evaluate` would do so for good.
            self.is_fsdp_enabled = False
            self.model.to(self.args.device)
        if not self.args.should_log:
            logging.getLogger("hf_incremental").setLevel(logging.ERROR)
        self._find_state()
        if not task_type(self.model).is_language:
            # A classifier's `forward(**kwargs)` does not divide by `num_items_in_batch`, as `Trainer` assumes it does.
            self.model_accepts_loss_kwargs = False
            if not learned_labels(self.model, attached(self.model)) and self.model.config.id2label:
                # `evaluate` would leave a trace that, on a head without a bias, looks like training.
                note_untrained(self.model, model_labels(self.model))

    @property
    def history(self) -> list[dict[str, Any]]:
        """One entry for each task that the model has learned, as in the manifest."""
        state = attached(self.model)
        return state.tasks if state else []

    def _find_state(self) -> None:
        near = [getattr(self.processing_class, "name_or_path", None), self.args.output_dir]
        attach(self.model, find_state(self.model, self._state_source, self.args.hub_token, near))

    def _refuse_unsupported(self) -> None:
        refuse_unsupported_wrappers(self)
        if not hasattr(self.model, "save_pretrained"):
            raise IncrementalError(f"Expected a Transformers or PEFT model, got {type(self.model).__name__}.")
        if any(config.is_prompt_learning for config in getattr(self.model, "peft_config", {}).values()):
            raise IncrementalError(
                "Prompt and prefix tuning are not supported. Use an adapter of weights, such as LoRA."
            )

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Learn one task. If that fails, the model is as it was before."""
        if self.model_init is not None:
            set_seed(self.args.seed)
            self.model = self.call_model_init(trial).to(self.args.device)
            self._find_state()
            self._task = None
        start = time.time()
        with distributed_context(self.args):
            self._check_push()
            self._place_model()
            figures = self._learn_in_closed_form() if isinstance(self.model, SSFNModel) else None
        if figures is not None:
            return self._without_steps(figures, start)
        if self._task and self._request != (id(self.train_dataset), self.incremental):
            # The task that was interrupted is not the one that is now asked for.
            self._snapshot.restore()
            self._task = None
        if self._task is None:
            self._snapshot, self._request = Snapshot(self.model), (id(self.train_dataset), replace(self.incremental))
        with self._undone_on_failure():
            with distributed_context(self.args):
                task = self._task = self._task or self._begin(self.train_dataset, self._setting())
                setattr(self.model.config, STATE_ID, f"{UNFINISHED} {from_main(task.id)}")
                record_in_adapter(self.model)
                check_resumable(resume_from_checkpoint, self.args.output_dir, self.model)
            if not task.needs_loop:
                return self._without_steps(self._finish(), start)
            with self._fresh_optimizer(), Loop(self, task, self._steering).installed():
                output = super().train(resume_from_checkpoint, trial, *args, **kwargs)  # type: ignore[misc]
            output.metrics.update(self._finish())
        self.log(dict(output.metrics))
        while self._deferred_saves:
            self.save_model(self._deferred_saves.pop())
        return output

    def prepare(self) -> dict[str, float]:
        """Give a trained model its importance and replay rows, without changing a weight. `train_dataset` is a sample
        of its old data, or None."""
        if isinstance(self.model, SSFNModel):
            raise IncrementalError("An SSFN head keeps all that it needs as it learns. There is nothing to prepare.")
        if self._task:
            raise IncrementalError("A task was interrupted. Finish it with `train` or `save_model` first.")
        try:
            with distributed_context(self.args):
                self._place_model()
                self._task = self._begin(self.train_dataset, replace(self._setting(), preparing=True))
                return self._finish()
        finally:
            self._task = None

    def _place_model(self) -> None:
        """`Trainer` leaves a model that it evaluates in 16 bits on the CPU until its loop starts."""
        if (self.args.fp16_full_eval or self.args.bf16_full_eval) and not getattr(self.model, "hf_device_map", None):
            self.model.to(self.args.device)
        same_weights(self.model)

    def _setting(self) -> Setting:
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        return Setting(self.incremental, self.args, self.accelerator.autocast, processor)

    def _without_steps(self, figures: dict[str, float], start: float) -> TrainOutput:
        metrics = speed_metrics("train", start, self.history[-1]["rows"]) | figures
        self.log(dict(metrics))
        return TrainOutput(0, 0.0, metrics)

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # An interrupted task stays open, for `train` to go on with or `save_model` to consolidate. Not so on many
            # processes, which stop at different steps, or with shards, which are lost.
            is_plain = self.args.world_size == 1 and not self.accelerator.is_fsdp2
            if not (self._task and isinstance(error, KeyboardInterrupt) and is_plain):
                self._snapshot.restore()
                self._task = None
            raise

    @contextmanager
    def _fresh_optimizer(self) -> Iterator[None]:
        if self._optimizers and self.optimizer is self._optimizers.spent:
            self._optimizers.rewind(self)
        else:
            self._optimizers = Optimizers(self)
        try:
            yield
        finally:
            self._optimizers.spent = self.optimizer

    def _begin(self, dataset: Any, setting: Setting) -> FinetuneTask:
        state = find_state(self.model)
        task = new_task(self.model, state, dataset, self.data_collator, setting)
        self._watch(state, task.given, setting, task.buffer, task.has_old)
        task.start()
        steers = task.protection.adapts and self._retention.sees_old_rows and not setting.preparing
        self._steering = Steering(task, self._retention.probe) if steers and self._retention.probe else None
        return task

    def _watch(self, state: State | None, new: Examples, setting: Setting, *stored: Any) -> None:
        """What both methods do before they change the model."""
        check_same_task(state, new)
        evaluation = evaluation_rows(self.model, self.eval_dataset, self.data_collator, setting)
        self._retention = Retention(self.model, state, new, evaluation, setting, *stored)
        if unused := self.incremental.unused(isinstance(self.model, SSFNModel), new.kind):
            logger.warning(f"With this method and `protect`, these settings have no effect: {', '.join(unused)}.")
        for note in cut_note(getattr(new.rows, "cut", 0)):
            logger.warning(note)

    def _learn_in_closed_form(self) -> dict[str, float]:
        if self.train_dataset is None:
            raise DataError("There is nothing to learn. Pass the rows as `train_dataset`.")
        state, setting = find_state(self.model), self._setting()
        rows = dataset_rows(self.model, self.train_dataset, self.data_collator, setting)
        kind, names = task_type(self.model, rows), model_labels(self.model)
        new = Examples(kind, rows, kind.targets(rows, names), names)
        self._watch(state, new, setting)
        return self._record(*learn_in_closed_form(self.model, state, new, setting))

    def _finish(self) -> dict[str, float]:
        task = self._task
        assert task
        record = {"rows": task.size, "digest": task.digest} | task.protection.record()
        if aside := len(task.given) - len(task.new):
            record["rows_set_aside"] = aside
        with distributed_context(self.args):
            # Batch norms have seen different rows, and a node may lack the best checkpoint.
            same_weights(self.model)
            state = same_result(self.model, task.finish())
            metrics = self._record(state, record | ({"prepared": True} if task.setting.preparing else {}))
        self._task = self._steering = None
        vars(self).pop("_snapshot", None)
        return metrics

    def _record(self, state: State, record: dict[str, Any]) -> dict[str, float]:
        """Enter a task in the history, and return its figures as metrics."""
        record = record | {"world_size": self.args.world_size, "replay_rows": len(state.replay or ())}
        record |= self._retention.result(state)
        del self._retention
        history = [*map(abridged, state.tasks), record]
        attach(self.model, replace(state, tasks=history))
        return metrics_of(history)


class IncrementalTrainer(IncrementalTrainerMixin, Trainer):
    """A `Trainer` whose every `train()` is one task. See `IncrementalTrainerMixin` for its two further arguments."""
