"""The data loaders of a trainer."""

import logging
import multiprocessing
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import seed_worker

from hf_incremental.architecture import is_ssfn
from hf_incremental.backend.overrides import replaced
from hf_incremental.data import Inputs
from hf_incremental.data.examples import Examples, SampledExamples
from hf_incremental.data.labels import has_labels
from hf_incremental.data.streams import is_stream
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.head import grow_head, note_untrained
from hf_incremental.strategies.replay.schedule import MixedEpochs
from hf_incremental.tasks.head import HeadTask
from hf_incremental.trainer.batches import POSITIONS, ShardedBatches, loader_with
from hf_incremental.trainer.part import TrainerPart
from hf_incremental.trainer.task import Task
from hf_incremental.types import DatasetLike


@dataclass
class Positions(Dataset[int]):
    """Examples are fetched a batch at a time, so an item is only its position."""

    size: int
    lengths: np.ndarray

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> int:
        return position


def _collate(examples: Examples | Inputs, is_in_loop: bool, positions: Sequence[int]) -> dict[str, Any]:
    inputs = examples.inputs if isinstance(examples, Examples) else examples
    return examples.batch(positions) | inputs.extras(positions) | ({POSITIONS: list(positions)} if is_in_loop else {})


class Loading(TrainerPart):
    """The part of `IncrementalTrainerMixin` that matches labels by name, and mixes replay examples into the batches.
    A language model keeps the trainer's own data set, collator and order."""

    _ends_idle = False

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The batches that `train` would train on. A classifier's head gets the outputs that their labels need."""
        task, self._ends_idle = self._task, False
        if task is None and self._task_type.has_head:
            task = self._planned()
        if task is None or isinstance(task.context.new, SampledExamples):
            return self._trainers_own_loader(task)
        if self._overrides("_get_train_sampler"):
            raise IncrementalError(
                "Replay orders the batches itself, so `_get_train_sampler` would be ignored. Use "
                "`train_sampling_strategy`, or weigh the examples in the loss."
            )
        context = task.context
        order = self._order(task, context.training.lengths, len(context.new))
        like = self._loader(context.training, len(order), is_in_loop=self._loop is not None)
        return self._sharded(like, order, self._train_batch_size)

    def get_eval_dataloader(self, eval_dataset: str | DatasetLike | None = None) -> DataLoader[Any]:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: DatasetLike | None) -> DataLoader[Any]:
        if test_dataset is None:
            raise DataError("There are no rows to evaluate. Pass them as `eval_dataset`.")
        if not isinstance(task := self._task_type, HeadTask):
            dataset, collator = task.tokenized(test_dataset, self._processor)
            with replaced(self, data_collator=collator), self._forking():
                return super().get_test_dataloader(dataset)
        inputs = task.inputs(test_dataset, self._processor)
        examples = task.labelled(inputs) if has_labels(inputs) else inputs
        if isinstance(examples, Examples) and (unknown := examples.labels().difference(examples.names)):
            logging.getLogger(__name__).warning(
                f"The model lacks the labels {quoted(sorted(unknown))}, and the loss leaves them out."
            )
        return self.accelerator.prepare(self._loader(examples, len(examples), is_in_loop=False))

    def _planned(self) -> Task:
        task = self._plan()
        task.select_examples()
        names, is_old = task.context.examples.names, task.context.is_old
        if names != task.task_type.names and not is_ssfn(self.model):
            grow_head(self.model, names, is_old.nonzero()[:, 0], self.args.seed)
            note_untrained(self.model, [name for name, learned in zip(names, is_old, strict=True) if not learned])
        return task

    def _trainers_own_loader(self, task: Task | None) -> DataLoader[Any]:
        dataset, collator = self._task_type.tokenized(self.train_dataset, self._processor)
        is_seen = (
            self.compute_loss_func or self.strategies or any(map(self._overrides, ("compute_loss", "training_step")))
        )
        if (
            task
            and collator
            and not (is_seen or is_stream(dataset) or self.args.train_sampling_strategy == "batch_rebalance")
        ):
            collator = task.task_type.training_collator(collator)
        with replaced(self, train_dataset=dataset, data_collator=collator), self._forking():
            loader = super().get_train_dataloader()
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        if task is None or is_stream(dataset) or type(batches) is not BatchSampler:
            return loader
        order: Any = batches.sampler
        if type(order) is LengthGroupedSampler:
            # Its groups would depend on the number of processes.
            order = self._order(task, np.asarray(order.lengths), len(order))
        return self._sharded(loader, order, batches.batch_size)

    @property
    def _start_method(self) -> str | None:
        """Collators refer to the model, which Linux's default, a fork server, would pickle with its hooks."""
        usual = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        forks = self.args.dataloader_num_workers and usual == "forkserver"
        return self.args.dataloader_multiprocessing_context or ("fork" if forks else None)

    def _forking(self) -> AbstractContextManager[None]:
        return replaced(self.args, dataloader_multiprocessing_context=self._start_method)

    def _loader(self, examples: Examples | Inputs, size: int, is_in_loop: bool) -> DataLoader[int]:
        args = self.args
        return DataLoader(
            Positions(size, examples.lengths),
            batch_size=args.eval_batch_size,
            collate_fn=partial(_collate, examples, is_in_loop),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and torch.accelerator.is_available(),
            persistent_workers=is_in_loop and args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=self._start_method,
            worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
        )

    def _order(self, task: Task, lengths: np.ndarray, new: int) -> MixedEpochs:
        args, context, strategy = self.args, task.context, self.args.train_sampling_strategy
        step_rows = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        seed = (args.seed if args.data_seed is None else args.data_seed) + context.number - 1
        if strategy == "random" and task.task_type.sorts_batches and context.config.sort_batches:
            strategy = "group_by_length"
        return MixedEpochs(lengths, new, context.replay_draws, strategy, step_rows, seed)

    def _sharded(self, like: DataLoader[Any], order: Any, batch_size: int) -> DataLoader[Any]:
        batches = ShardedBatches(order, batch_size, self.args)
        if not len(batches):
            raise DataError(f"`dataloader_drop_last` leaves nothing of {len(order)} rows. Lower the batch size.")
        self._ends_idle = batches.ends_idle
        return loader_with(batches, like, self.accelerator)
