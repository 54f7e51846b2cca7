"""The drop-in replacement for `Trainer`."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EvalPrediction,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import PredictionOutput, TrainOutput, align_special_tokens, speed_metrics

from hf_incremental.architecture import has_been_trained, is_ssfn, is_stock
from hf_incremental.backend.distributed import distributed_context, from_main
from hf_incremental.backend.launches import use_one_gpu
from hf_incremental.backend.quantisation import keep_differentiable
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.backend.wrapping import place, refuse_unsupported_wrappers
from hf_incremental.checkpoint.fingerprint import matches
from hf_incremental.checkpoint.foreign_heads import foreign_head
from hf_incremental.checkpoint.layout import STATE_ID
from hf_incremental.checkpoint.locate import UNFINISHED, attach, attached, find_state, learned_labels
from hf_incremental.checkpoint.publish import check_destination
from hf_incremental.checkpoint.wrapping import record_in_adapter
from hf_incremental.config import IncrementalConfig
from hf_incremental.data import Batch, Inference
from hf_incremental.data.streams import as_rows
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.head import note_untrained
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import HeadLoss, TaskContext
from hf_incremental.trainer.agreement import same_weights
from hf_incremental.trainer.evaluation import Evaluating
from hf_incremental.trainer.head_loss import head_loss
from hf_incremental.trainer.loaders import Loading
from hf_incremental.trainer.loop import Loop
from hf_incremental.trainer.publishing import Publishing
from hf_incremental.trainer.safety import Optimizers, check_resumable, check_supported, make_trainable
from hf_incremental.trainer.task import EvalDatasets, Task
from hf_incremental.types import Collator, DatasetLike, Model, Processor


class IncrementalTrainerMixin(Publishing, Loading, Evaluating):
    """Makes every `train()` of a `Trainer` subclass one task. List it before that class.

    Args:
        *args, **kwargs: That class's arguments.
        incremental, incremental_state, strategies, unlabeled_dataset: As for `IncrementalTrainer`.

    Example:
        >>> class IncrementalSFTTrainer(IncrementalTrainerMixin, trl.SFTTrainer):
        ...     pass
    """

    control: TrainerControl
    wrong_corrections: Sequence[int] = ()
    """The positions in `train_dataset` of the corrected rows that the latest task's model still gets wrong."""
    _optimizers: Optimizers | None = None
    _request: tuple[int, IncrementalConfig] | None = None

    def __init__(
        self,
        *args: Any,
        incremental: IncrementalConfig | None = None,
        incremental_state: str | os.PathLike[str] | None = None,
        strategies: Sequence[Strategy] = (),
        unlabeled_dataset: DatasetLike | None = None,
        **kwargs: Any,
    ) -> None:
        self.incremental, self.strategies = incremental or IncrementalConfig(), list(strategies)
        self.unlabeled_dataset = unlabeled_dataset
        self._state_source, self._deferred_saves = incremental_state, set()
        super().__init__(*args, **kwargs)
        use_one_gpu(self.args)
        self._train_batch_size = self.args.train_batch_size
        refuse_unsupported_wrappers(self)
        check_supported(self.model)
        place(self, self._task_type.stays_sharded)
        if not self.args.should_log:
            logging.getLogger("hf_incremental").setLevel(logging.ERROR)
        self._find_state()
        if self._task_type.has_head:
            # A classifier's `forward(**kwargs)` does not divide by `num_items_in_batch`, as `Trainer` assumes it does.
            self.model_accepts_loss_kwargs = False
            if not learned_labels(self.model, attached(self.model)) and self._task_type.names:
                # `evaluate` would leave a trace that, on a head without a bias, looks like training.
                note_untrained(self.model, self._task_type.names)

    @property
    def history(self) -> list[dict[str, Any]]:
        """One entry for each task that the model has learned, as in the manifest."""
        state = attached(self.model)
        return state.tasks if state else []

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Learn `train_dataset` as one task. If that fails, the model is as it was before.

        Args:
            resume_from_checkpoint, trial, ignore_keys_for_eval: As for `Trainer`.

        Returns:
            `Trainer`'s output. Its metrics also say how the old and the new labels do.
        """
        if self.model_init is not None:
            set_seed(self.args.seed)
            self.model, self._task = self.call_model_init(trial), None
            place(self, self._task_type.stays_sharded)
            self.model = self.model if is_sharded(self.model) else self.model.to(self.args.device)
            self._find_state()
        start, request = time.time(), (id(self.train_dataset), replace(self.incremental))
        if self._task and self._request != request:
            # The task that was interrupted is not the one that is now asked for.
            self._abandon()
        self._request = request
        with self._undone_on_failure():
            with distributed_context(self.args):
                self._check_push()
                task = self._task or self._begin()
                if not len(task.context.examples):
                    return self._nothing_new(task.context, start)
                setattr(self.model.config, STATE_ID, f"{UNFINISHED} {from_main(task.id)}")
                record_in_adapter(self.model)
                check_resumable(resume_from_checkpoint, self.args.output_dir, self.model)
            if task.context.needs_training:
                self._loop = Loop(self, task, lambda: self._finish(self.state.log_history[-1]))
                with self._fresh_optimizer(), self._loop.installed():
                    output = super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)
            else:
                output = self._without_steps(speed_metrics("train", start, task.context.examples.size))
            if self._was_changed_at_the_end():
                self._task = task
                self._finish({})
        while self._deferred_saves:
            self.save_model(self._deferred_saves.pop())
        output.metrics.update(self._task_metrics)
        return output

    def prepare(self) -> dict[str, float]:
        """Give a trained model its importance and replay examples, without changing a weight.

        `train_dataset` is a sample of its old data, or None.

        Returns:
            The model's metrics on `eval_dataset`, or on the examples that it holds out.
        """
        if self._task:
            raise IncrementalError("A task was interrupted. Finish it with `train` or `save_model` first.")
        with distributed_context(self.args):
            self._ready_model()
            context = self._context()
            examples = self._task_type.for_task(self.train_dataset, context).old_examples(self.train_dataset, context)
            task = Task(context, examples, self.strategies)
            # Examples that the model has generated are no data that it was given.
            context.record |= {"rows": 0} if self.train_dataset is None else {}
            return task.prepare(self.eval_dataset)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """As `Trainer.evaluate`. During training, it scores the model that would be saved if training ended now."""
        with self._loop.as_saved() if self._loop else nullcontext():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """As `Trainer.predict`, and during training as `evaluate`."""
        with self._loop.as_saved() if self._loop else nullcontext():
            return super().predict(*args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *args: Any, **kwargs: Any) -> tuple[list[Batch], Any]:
        get = super().get_batch_samples
        if not self._loop:
            return get(epoch_iterator, *args, **kwargs)
        return self._loop.fetch(lambda batches: get(batches, *args, **kwargs), epoch_iterator, self._ends_idle)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._loop and self._loop.is_in_batch:
            self._loop.watch(loss)
        return loss

    def compute_loss_context_manager(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.enter_context(super().compute_loss_context_manager())
        if self._loop and self._loop.is_in_batch:
            stack.enter_context(self._loop.fast_path())
        return stack

    def floating_point_ops(self, inputs: Batch) -> int:
        """`Trainer` calls nothing else that is public between a step's backward passes and its clipping."""
        if self._loop:
            self._loop.after_backward()
        return super().floating_point_ops(inputs)

    def _find_state(self) -> None:
        keep_differentiable(self.model)
        near = [getattr(self.processing_class, "name_or_path", None), self.args.output_dir]
        attach(
            self.model,
            find_state(self.model, self._state_source, self.args.hub_token, near, self.incremental.rebuild_state),
        )

    def _ready_model(self) -> None:
        # `Trainer` does these only once its loop starts.
        if (self.args.fp16_full_eval or self.args.bf16_full_eval) and not getattr(self.model, "hf_device_map", None):
            self.model.to(self.args.device)
        if isinstance(self.processing_class, PreTrainedTokenizerBase | ProcessorMixin) and not is_ssfn(self.model):
            align_special_tokens(self.model, self.processing_class)
        same_weights(self.model)

    def _context(self) -> TaskContext:
        model, args, state = self.model, self.args, find_state(self.model)
        # Whoever never evaluates has had no reason to lower that size.
        is_given = args.per_device_eval_batch_size != TrainingArguments.per_device_eval_batch_size
        size = args.per_device_eval_batch_size if is_given else args.per_device_train_batch_size
        if is_ssfn(model) and size == TrainingArguments.per_device_train_batch_size:
            # Nothing is trained, so a size that was left alone says nothing of the memory. The tokens bound a batch.
            size = self._task_type.inference_batch_size
        inference = Inference(model, size, self.accelerator.autocast, not (args.disable_tqdm or args.process_index))
        learned, config = learned_labels(model, state), self.incremental.after(state.settings if state else None)
        has_old = bool(learned) if self._task_type.has_head else bool(state) or has_been_trained(model)
        context = TaskContext(model, config, args, self._processor, inference, state, learned, has_old)
        if (given := self.unlabeled_dataset) is not None:
            context.unlabeled = as_rows(given)
            context.self_labelled = self._task_type.unlabeled_examples(context.unlabeled, context)
        return context

    def _plan(self) -> Task:
        if self.train_dataset is None:
            raise DataError("There is nothing to learn. Pass the rows as `train_dataset`.")
        context = self._context()
        examples = self._task_type.for_task(self.train_dataset, context).training_examples(self.train_dataset, context)
        is_first = self._task_type.has_head and not (context.previous or context.learned)
        if is_first and self._state_source != "none" and (head := foreign_head(self.model)):
            check_destination(Path(self.args.output_dir))
            head.check_labels(examples.labels())
            logging.getLogger(__name__).warning(head.problem)
        return Task(context, examples, self.strategies)

    def _begin(self) -> Task:
        make_trainable(self.model, self.args)
        self._ready_model()
        task, self.wrong_corrections = self._plan(), []
        if not len(task.context.examples):
            return task
        self._task = task
        task.context.head_loss = cache(partial(self._head_loss, task.context))
        task.start(self.eval_dataset)
        return task

    def _head_loss(self, context: TaskContext) -> HeadLoss | None:
        def backward(batch: Batch) -> None:
            items = torch.tensor(len(batch["labels"]), device=batch["labels"].device)
            if in_step:
                self.training_step(self.model, batch, items)
            else:
                self.compute_loss(self.model, batch, num_items_in_batch=items).backward()

        is_own = self.compute_loss_func or self.label_smoother or self._overrides("compute_loss")
        in_step = not is_own and self._loop and self._loop.penalties.saw_own_loss
        return head_loss(context, backward) if is_own or in_step or not is_stock(self.model) else None

    def _finish(self, logs: dict[str, float] | None = None) -> None:
        """With `logs`, log the task's metrics beside them."""
        assert self._task
        with distributed_context(self.args):
            self._task_metrics, self.wrong_corrections = self._task.finish(), self._task.mistaken
        self._task = None
        if logs is not None:
            self.log({name: value for name, value in logs.items() if name != "step"} | self._task_metrics)

    def _without_steps(self, metrics: dict[str, float]) -> TrainOutput:
        """Loggers open their run when training begins, and close it when it ends."""
        self.state.global_step = self.state.max_steps = 0
        self.control = self.callback_handler.on_train_begin(self.args, self.state, self.control)
        self._finish(metrics)
        self.control = self.callback_handler.on_train_end(self.args, self.state, self.control)
        return TrainOutput(0, 0.0, metrics)

    def _nothing_new(self, context: TaskContext, start: float) -> TrainOutput:
        if context.previous and context.ledger is not context.previous.ledger:
            # It has recognised the rows of a task that it lacked.
            attach(self.model, replace(context.previous, ledger=context.ledger))
        logging.getLogger(__name__).warning(
            "The model has already learned all of these rows, so nothing was changed. To train on them again, set "
            "`allow_repeat`."
        )
        return TrainOutput(0, 0.0, speed_metrics("train", start, 0))

    def _was_changed_at_the_end(self) -> bool:
        """By a callback, say to the weights' moving average."""
        owners = (type(callback).__module__ for callback in self.callback_handler.callbacks)
        state, stock = attached(self.model), ("transformers.", "hf_incremental.")
        is_changed = not all(owner.startswith(stock) for owner in owners) and state and not matches(self.model, state)
        with distributed_context(self.args):
            return bool(from_main(is_changed))

    def _abandon(self) -> None:
        if self._task:
            self._task.undo()
        self._task = None

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # An interrupted task stays open, for `train` to go on with or `save_model` to consolidate. Not so on many
            # processes, which stop at different steps, or under FSDP2.
            is_plain = self.args.world_size == 1 and not self.accelerator.is_fsdp2
            if not (self._task and self._task.is_ready and isinstance(error, KeyboardInterrupt) and is_plain):
                self._abandon()
            raise
        finally:
            self._loop = None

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


class IncrementalTrainer(IncrementalTrainerMixin, Trainer):
    """A `Trainer` whose every `train()` is one task: it learns `train_dataset`, and keeps what the model knew.

    Args:
        incremental: The settings of the task.
        incremental_state: Where the state is, if not with the model: a folder, a Hub id with an optional "@revision",
            or "none" to go on without it.
        strategies: Methods of your own, which run after the task type's.
        unlabeled_dataset: Inputs that the model sees in use, such as a list of texts. What it now makes of them is
            replayed, and shows what it forgets.

    All others are `Trainer`'s.

    Example:
        >>> model = AutoModelForSequenceClassification.from_pretrained("last-month")
        >>> trainer = IncrementalTrainer(model, args, train_dataset=new_rows, processing_class=tokenizer)
        >>> trainer.train()
        >>> trainer.save_model("this-month")
    """

    def __init__(
        self,
        model: Model | None = None,
        args: TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: DatasetLike | None = None,
        eval_dataset: EvalDatasets = None,
        processing_class: Processor | None = None,
        model_init: Callable[..., Model] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        incremental: IncrementalConfig | None = None,
        incremental_state: str | os.PathLike[str] | None = None,
        strategies: Sequence[Strategy] = (),
        unlabeled_dataset: DatasetLike | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(**given)
