"""What a task adds to `Trainer`'s own training loop."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_incremental.backend.fast_path import FastPath
from hf_incremental.data.padding import IGNORED
from hf_incremental.errors import IncrementalError
from hf_incremental.trainer.finetune import FinetuneTask
from hf_incremental.trainer.head_task import HeadTask
from hf_incremental.trainer.language import LanguageModelTask
from hf_incremental.trainer.loaders import POSITIONS
from hf_incremental.trainer.safety import FiniteLoss
from hf_incremental.trainer.steering import Steering
from hf_incremental.trainer.tuning import replaced
from hf_incremental.trainer.wrappers import wrapping

_LABELS = ("labels", "shift_labels")


@dataclass
class _Part:
    """One of a step's batches on this process."""

    is_idle: bool
    """Whether its row only keeps the process in step with the others."""
    share: Tensor | float = 1.0
    """Of the step's rows or tokens on all processes, times their number, since they average their gradients."""


class Loop:
    def __init__(self, trainer: Any, task: FinetuneTask, steering: Steering | None) -> None:
        self._trainer, self._task, self._steering = trainer, task, steering
        self._finite = FiniteLoss()
        self._parts: deque[_Part] = deque()
        self._part: _Part | None = None
        # These wrap the model only once the loop has begun.
        is_wrapped = trainer.args.torch_compile or trainer.accelerator.is_fsdp2
        self._shortcuts: Any = nullcontext if is_wrapped else FastPath(task.model, training=True)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Fit the trainer and the model for the loop, and restore both afterwards."""
        trainer, task, shutoff = self._trainer, self._task, self._task.protection.shutoff
        if trainer.lr_scheduler and task.draws and trainer.args.max_steps < 0:
            logging.getLogger(__name__).warning(
                f"Replay adds {task.draws:,} rows to each epoch. Your own scheduler must allow for them."
            )
        # On the instance, so that the task's terms also reach a subclass's own methods.
        changes: dict[str, Any] = {
            "model_init": None,
            "training_step": partial(self._step, trainer.training_step),
            "compute_loss": partial(self._loss, trainer.compute_loss),
            "get_batch_samples": partial(self._batches, trainer.get_batch_samples),
        }
        if isinstance(task, LanguageModelTask):
            scales = trainer.model_accepts_loss_kwargs and task.model_scales_its_loss()
            changes |= {
                "train_dataset": task.dataset,
                "data_collator": task.collator,
                "model_accepts_loss_kwargs": scales,
            }
        with ExitStack() as undo:
            undo.callback(setattr, trainer, "is_in_train", False)
            for callback in filter(None, [self._finite, shutoff, self._steering]):
                trainer.add_callback(callback)
                undo.callback(trainer.remove_callback, callback)
            if shutoff:
                undo.enter_context(shutoff.driven(not self._steering or task.setting.config.shutoff_share is not None))
            undo.enter_context(task.training())
            undo.enter_context(wrapping(trainer))
            undo.enter_context(replaced(trainer, **changes))
            yield

    def _step(self, training_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        task, accelerator, protection = self._task, self._trainer.accelerator, self._task.protection
        is_last, part = accelerator.sync_gradients, self._parts.popleft()
        if is_last and isinstance(task, LanguageModelTask):
            # Before the step's last batch, whose backward pass also reduces these gradients over the processes. FSDP
            # would hold them whole until then.
            with nullcontext() if self._trainer.is_fsdp_enabled else accelerator.no_sync(model), self._shortcuts():
                for replayed in task.replay_losses(model.train(), task.replayed(self._trainer.state.global_step)):
                    accelerator.backward(replayed)
        # A batch in which no token happens to be masked has a NaN loss, but no gradient.
        is_empty = (inputs["labels"] == IGNORED).all() if "labels" in inputs else False
        protection.count_activations(not part.is_idle)
        with replaced(self, _part=part):
            loss = training_step(model, inputs, *args, **kwargs)
        if is_last and protection.ewc:
            scaler = accelerator.scaler
            protection.ewc.add_gradient(scaler and scaler.scale(torch.ones((), device=loss.device)))
        if is_last and protection.shutoff:
            protection.shutoff.zero_gradients()
            protection.follow(self._trainer.optimizer)
        self._finite.watch(loss.isfinite() | is_empty)
        return loss

    def _batches(self, get_batch_samples: Any, batches: Any, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        trainer, task = self._trainer, self._task
        hidden: dict[str, Tensor] = {}
        batches, items = get_batch_samples(self._hiding_idle_labels(batches, hidden), *args, **kwargs)
        if isinstance(task, HeadTask) and not all(POSITIONS in batch for batch in batches):
            raise IncrementalError("Replay needs IncrementalTrainer's own `get_train_dataloader`. Do not override it.")
        self._parts = deque(_Part(bool(hidden) and batch is batches[-1]) for batch in batches)
        if hidden:
            batches[-1].update(hidden)
            items = items if items is None else items.clamp(min=1)
        self._is_scaled = trainer.loss_is_scaled_for_ga
        if self._is_scaled is None:
            counts = trainer.model_accepts_loss_kwargs and items is not None
            self._is_scaled = counts or trainer.compute_loss_func is not None
        if isinstance(task, HeadTask) or not self._is_scaled:
            self._weigh(batches)
        return batches, items

    def _hiding_idle_labels(self, batches: Iterator[Any], hidden: dict[str, Tensor]) -> Iterator[Any]:
        """`Trainer` counts a step's labels as it fetches them."""
        state = self._trainer.accelerator.gradient_state
        # `yield from` would close the epoch's iterator together with this one.
        for batch in batches:
            if self._trainer._ends_idle and state.end_of_dataloader:
                hidden.update({key: batch[key] for key in _LABELS if key in batch})
                batch.update({key: torch.full(one.shape, IGNORED, device=one.device) for key, one in hidden.items()})
            yield batch

    def _weigh(self, batches: list[Any]) -> None:
        args, pairs = self._trainer.args, zip(batches, self._parts, strict=True)
        amounts = [self._task.amount(batch) * (not part.is_idle) for batch, part in pairs]
        total = sum(amounts)
        if args.world_size > 1:
            total = self._trainer.accelerator.reduce(torch.zeros((), device=args.device) + total, "sum")
        for part, amount in zip(self._parts, amounts, strict=True):
            part.share = args.world_size * amount / (total + (total == 0))

    def _loss(self, compute_loss: Any, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        trainer, task, part = self._trainer, self._task, self._part
        loss_of = partial(compute_loss, model, inputs, *args, **kwargs)
        if part is None:
            return loss_of()
        with self._shortcuts():
            loss, penalty = (
                task.terms(inputs.pop(POSITIONS), inputs, loss_of) if isinstance(task, HeadTask) else (loss_of(), None)
            )
        # `Trainer` averages over a step's batches. Weighing them by their shares makes that one large batch's mean.
        share = part.share if self._is_scaled else part.share * trainer.current_gradient_accumulation_steps
        if not self._is_scaled:
            loss = loss * share
        elif part.is_idle:
            loss = loss * 0
        return loss if penalty is None else loss + task.protection.emphasis * share * penalty
