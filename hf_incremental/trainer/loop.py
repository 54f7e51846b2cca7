"""What a task adds to `Trainer`'s own training loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_incremental.errors import IncrementalError
from hf_incremental.rows.padding import IGNORED
from hf_incremental.trainer.finetune import FinetuneTask
from hf_incremental.trainer.head_task import HeadTask
from hf_incremental.trainer.language import LanguageModelTask
from hf_incremental.trainer.loaders import POSITIONS
from hf_incremental.trainer.safety import FiniteLoss
from hf_incremental.trainer.steering import Steering
from hf_incremental.trainer.tuning import replaced


class Loop:
    def __init__(self, trainer: Any, task: FinetuneTask, steering: Steering | None) -> None:
        self._trainer, self._task, self._steering = trainer, task, steering
        self._finite = FiniteLoss()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Fit the trainer and the model for the loop, and restore both afterwards."""
        trainer, task, shutoff = self._trainer, self._task, self._task.protection.shutoff
        if trainer.lr_scheduler and task.draws and trainer.args.max_steps < 0:
            logging.getLogger(__name__).warning(
                f"Replay adds {task.draws:,} rows to each epoch. Your own scheduler must allow for them."
            )
        # On the instance, so that the task's terms also reach a subclass's own methods.
        changes: dict[str, Any] = {"model_init": None, "training_step": partial(self._step, trainer.training_step)}
        if isinstance(task, LanguageModelTask):
            scales = trainer.model_accepts_loss_kwargs and task.model_scales_its_loss()
            changes |= {
                "train_dataset": task.dataset,
                "data_collator": task.collator,
                "model_accepts_loss_kwargs": scales,
            }
        else:
            changes["compute_loss"] = partial(self._loss, trainer.compute_loss)
            changes["get_batch_samples"] = partial(self._batches, trainer.get_batch_samples)
        trainer.model_wrapped = trainer.model
        with ExitStack() as undo:
            undo.callback(trainer.accelerator.unwrap_model, trainer.model, keep_fp32_wrapper=False)
            undo.callback(setattr, trainer, "is_in_train", False)
            for callback in filter(None, [self._finite, shutoff, self._steering]):
                trainer.add_callback(callback)
                undo.callback(trainer.remove_callback, callback)
            if shutoff:
                undo.callback(shutoff.detach)
            undo.enter_context(task.training())
            undo.enter_context(replaced(trainer, **changes))
            yield

    def _step(self, training_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        task, accelerator = self._task, self._trainer.accelerator
        is_last = accelerator.sync_gradients
        if is_last and isinstance(task, LanguageModelTask):
            # Before the step's last batch, whose backward pass also reduces these gradients over the processes.
            with accelerator.no_sync(model):
                for part in task.replay_losses(model.train(), task.replayed(self._trainer.state.global_step)):
                    accelerator.backward(part)
        # A batch in which no token happens to be masked has a NaN loss, but no gradient.
        is_idle = (inputs["labels"] == IGNORED).all() if "labels" in inputs else False
        loss = training_step(model, inputs, *args, **kwargs)
        if is_last and task.protection.ewc:
            one = torch.ones((), device=loss.device)
            task.protection.ewc.add_gradient(accelerator.scaler.scale(one) if accelerator.scaler else 1.0)
        self._finite.watch(loss.isfinite() | is_idle)
        return loss

    def _batches(self, get_batch_samples: Any, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        assert isinstance(self._task, HeadTask)
        batches, items = get_batch_samples(*args, **kwargs)
        if not all(POSITIONS in batch for batch in batches):
            raise IncrementalError("Replay needs IncrementalTrainer's own `get_train_dataloader`. Do not override it.")
        total = sum(map(self._task.amount, batches))
        self._step_amount = total + (total == 0)
        return batches, items

    def _loss(self, compute_loss: Any, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if POSITIONS not in inputs:
            return compute_loss(model, inputs, *args, **kwargs)
        trainer, task = self._trainer, self._task
        assert isinstance(task, HeadTask)
        # `Trainer` averages over a step's batches. Weighing them by their rows makes that one large batch's mean.
        share = task.amount(inputs) / self._step_amount
        positions = inputs.pop(POSITIONS)
        loss, penalty = task.terms(positions, inputs, partial(compute_loss, model, inputs, *args, **kwargs))
        scaled = trainer.loss_is_scaled_for_ga
        if not (trainer.compute_loss_func is not None if scaled is None else scaled):
            share = share * trainer.current_gradient_accumulation_steps
            loss = loss * share
        return loss if penalty is None else loss + task.protection.emphasis * share * penalty
