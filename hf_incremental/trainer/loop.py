"""Call a task's strategies from `Trainer`'s own training loop."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DefaultFlowCallback, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_incremental.backend.distributed import distributed_context, gathered
from hf_incremental.backend.fast_path import FastPath
from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.sharding import WholeModel, is_sharded
from hf_incremental.backend.wrapping import wrapping
from hf_incremental.data import Batch, evaluating, on_device
from hf_incremental.data.examples import SampledExamples
from hf_incremental.data.padding import IGNORED
from hf_incremental.errors import IncrementalError
from hf_incremental.strategies.context import Step
from hf_incremental.trainer.batches import POSITIONS
from hf_incremental.trainer.penalty import Penalties
from hf_incremental.trainer.safety import Snapshot
from hf_incremental.trainer.task import Task

_LABELS = ("labels", "shift_labels")


@dataclass
class _Part:
    """One of a step's batches on this process."""

    batch: Batch
    positions: list[int]
    is_idle: bool
    share: Tensor | float = 1.0
    """Of the step's examples or tokens on all processes, times their number, since they average their gradients."""


class Loop(TrainerCallback):
    """`finish` is called once the model is plain again, and before any other callback hears that training has ended."""

    def __init__(self, trainer: Trainer, task: Task, finish: Callable[[], None]) -> None:
        self._trainer, self._task, self._context, self._finish = trainer, task, task.context, finish
        self._parts: deque[_Part] = deque()
        self._finite, self._undo, self._is_final = torch.tensor(True), ExitStack(), False
        self.whole: WholeModel | None = None
        self.penalties = Penalties(task)
        self._is_sharded = trainer.accelerator.is_fsdp2 or is_sharded(task.context.model)
        # These wrap the model only once the loop has begun.
        is_wrapped = trainer.args.torch_compile or trainer.accelerator.is_fsdp2
        self.fast_path: Callable[[], AbstractContextManager[None]]
        self.fast_path = nullcontext if is_wrapped else FastPath(task.context.model, training=True)

    @property
    def is_in_batch(self) -> bool:
        return bool(self._context.step and self._context.step.batch)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Fit the trainer and the model for the loop, and restore both afterwards."""
        trainer, context, callbacks = self._trainer, self._context, self._trainer.callback_handler.callbacks
        if trainer.lr_scheduler and context.replay_draws and trainer.args.max_steps < 0:
            logging.getLogger(__name__).warning(
                f"Replay adds {context.replay_draws:,} rows to each epoch. Your own scheduler must allow for them: "
                "count its steps from `len(trainer.get_train_dataloader())`."
            )
        settings: dict[str, object] = {"model_init": None, "model_accepts_loss_kwargs": self._model_scales_its_loss()}
        if isinstance(context.new, SampledExamples):
            settings |= {"train_dataset": context.new.dataset, "data_collator": context.new.collator}
        callbacks.insert(sum(isinstance(callback, DefaultFlowCallback) for callback in callbacks[:1]), self)
        try:
            with self._undo as undo:
                undo.callback(setattr, trainer, "is_in_train", False)
                undo.callback(setattr, context, "step", None)
                for strategy in self._task.strategies:
                    undo.enter_context(strategy.while_training(context))
                undo.enter_context(self.penalties.installed())
                self.whole = undo.enter_context(wrapping(trainer))
                undo.enter_context(replaced(trainer, **settings))
                yield
        except KeyboardInterrupt:
            self._optimizer_mode("eval")
            raise
        finally:
            trainer.remove_callback(self)

    @contextmanager
    def as_saved(self) -> Iterator[None]:
        """The model as it would be saved if training ended now."""
        if self._is_final or not (self._context.step and self._task.uses("finalize_model")):
            yield
            return
        self._optimizer_mode("eval")
        with ExitStack() as undo:
            undo.enter_context(replaced(self, _is_final=True))
            undo.enter_context(replaced(self._context.step, batch=None))
            undo.enter_context(self.whole.meanwhile(on_device=True) if self.whole else nullcontext())
            undo.callback(Snapshot(self._context.model).restore)
            with distributed_context(self._trainer.args):
                self._task.finalize_model()
            yield

    def fetch(
        self, get: Callable[[Iterator[Batch]], tuple[list[Any], Any]], batches: Iterator[Batch], ends_idle: bool
    ) -> tuple[list[Batch], Any]:
        """A step's batches, and the number of their labels. `ends_idle` says that the epoch's last is not to count."""
        trainer, hidden = self._trainer, dict[str, Tensor]()
        found, items = get(self._hiding_last_labels(batches, hidden) if ends_idle else batches)
        if not (isinstance(self._context.new, SampledExamples) or all(POSITIONS in batch for batch in found)):
            raise IncrementalError("Replay needs IncrementalTrainer's own `get_train_dataloader`. Do not override it.")
        if hidden:
            found[-1].update(hidden)
            items = items if items is None else items.clamp(min=1)
        self._parts = deque(_Part(one, one.pop(POSITIONS, []), bool(hidden) and one is found[-1]) for one in found)
        self._is_scaled = trainer.loss_is_scaled_for_ga
        if self._is_scaled is None:
            counts = trainer.model_accepts_loss_kwargs and items is not None
            self._is_scaled = counts or trainer.compute_loss_func is not None
        amounts = [self._task.task_type.amount(part.batch) * (not part.is_idle) for part in self._parts]
        total, args = sum(amounts), trainer.args
        if args.world_size > 1:
            total = trainer.accelerator.reduce(torch.zeros((), device=args.device) + total, "sum")
        for part, amount in zip(self._parts, amounts, strict=True):
            part.share = args.world_size * amount / (total + (total == 0))
        return found, items

    def watch(self, loss: Tensor) -> None:
        """`Trainer` would hide a loss that is not finite in its logs, and go on."""
        batch = self._step.batch or {}
        # A batch in which no token happens to be masked has a NaN loss, but no gradient.
        is_empty = (batch["labels"] == IGNORED).all() if "labels" in batch else False
        self._finite = (loss.isfinite() | is_empty) & self._finite

    def after_backward(self, is_unscaled: bool = False) -> None:
        """Called after each batch, and acts after a step's last."""
        if self._parts or not self.is_in_batch:
            return
        self.penalties.check_applied()
        self._step.batch, self._step.loss_scale = None, None if is_unscaled else self._step.loss_scale
        self._each("after_backward")

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._context.step = self._step = Step(state, self._trainer.optimizer, self._backward)
        if self.whole:
            self.whole.park()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        scaler = self._trainer.accelerator.scaler
        self._step.loss_scale = scaler and scaler.scale(torch.ones((), device=args.device))
        self._optimizer_mode("train")
        self._each("before_step")
        self._next_batch()

    def on_substep_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._next_batch()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Unless a subclass has kept the trainer from calling it before clipping.
        self.after_backward(is_unscaled=True)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._each("after_step")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Reading the flag makes the host wait for an accelerator or another process, so it is then read seldom.
        is_free = self._finite.is_cpu and args.world_size == 1
        if is_free or control.should_log or control.should_save or control.should_evaluate:
            self._check_finite()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._check_finite()
        # A schedule-free optimizer trains at other weights than those that it has learned.
        self._optimizer_mode("eval")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._undo.close()
        self._finish()

    def _each(self, hook: str) -> None:
        for strategy in self._task.strategies:
            getattr(strategy, hook)(self._context)

    def _next_batch(self) -> None:
        part, step = self._parts.popleft(), self._step
        step.positions, step.is_idle = part.positions, part.is_idle
        for strategy in self._task.strategies:
            strategy.before_batch(self._context, part.batch)
        # A copy, since a loss of the user's own may take the labels out.
        step.batch = dict(part.batch)
        # `Trainer` averages over a step's batches. Weighing them by their shares makes that one large batch's mean.
        weight = (
            float(not part.is_idle)
            if self._is_scaled
            else part.share * self._trainer.current_gradient_accumulation_steps
        )
        self.penalties.begin(weight, part.share if step.loss_scale is None else part.share * step.loss_scale)

    def _backward(self, loss_of: Callable[[nn.Module], Tensor]) -> None:
        """The step's last batch also reduces these gradients over the processes. FSDP would hold them whole."""
        trainer, model = self._trainer, self._trainer.model_wrapped
        with nullcontext() if self._is_sharded else trainer.accelerator.no_sync(model), self.fast_path():
            trainer.accelerator.backward(loss_of(model.train()))

    def _optimizer_mode(self, mode: str) -> None:
        if callable(switch := getattr(self._trainer.optimizer, mode, None)):
            switch()

    def _check_finite(self) -> None:
        args = self._trainer.args
        with distributed_context(args):
            finite = all(gathered(bool(self._finite)))
        if not finite:
            raise IncrementalError(
                f"The loss was NaN or infinite by step {self._step.state.global_step}, so the task was not learned and "
                f"the model is as it was. Lower the learning rate, which is {args.learning_rate:g}."
            )

    def _hiding_last_labels(self, batches: Iterator[Batch], hidden: dict[str, Tensor]) -> Iterator[Batch]:
        """`Trainer` counts a step's labels as it fetches them."""
        # `yield from` would close the epoch's iterator together with this one.
        for batch in batches:
            if self._trainer.accelerator.gradient_state.end_of_dataloader:
                hidden.update({key: batch[key] for key in _LABELS if key in batch} or dict([next(iter(batch.items()))]))
                batch.update({key: torch.full_like(batch[key], IGNORED) for key in _LABELS if key in batch})
            yield batch

    @torch.no_grad()
    def _model_scales_its_loss(self) -> bool:
        """`Trainer` assumes that a `forward(**kwargs)` divides by `num_items_in_batch`. Many ignore it."""
        model = self._context.model
        if not self._trainer.model_accepts_loss_kwargs:
            return False
        batch = on_device(self._context.new.batch([0]), next(model.parameters()))
        with evaluating(model):
            few, many = (model(**batch, num_items_in_batch=items)["loss"] for items in (1, 1000))
        return bool(many < few / 2)
