"""The data loaders of a trainer."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import seed_worker

from hf_incremental.data import Inputs
from hf_incremental.data.labels import has_labels
from hf_incremental.data.streams import is_stream
from hf_incremental.errors import DataError
from hf_incremental.files.table import quoted
from hf_incremental.strategies.replay.schedule import MixedEpochs
from hf_incremental.tasks import Examples, LanguageTask, labelled, task_type
from hf_incremental.tasks.texts import tokenized
from hf_incremental.trainer.batches import ShardedBatches, loader_with
from hf_incremental.trainer.starting import dataset_rows
from hf_incremental.trainer.tuning import replaced

POSITIONS = "incremental_positions"


@dataclass
class Positions(Dataset[int]):
    """Rows are fetched a batch at a time, so an item is only its position."""

    size: int
    lengths: np.ndarray

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> int:
        return position


def _collate(rows: Examples | Inputs, training: bool, positions: Sequence[int]) -> dict[str, Any]:
    source = rows.rows if isinstance(rows, Examples) else rows
    batch: dict[str, Any] = rows.batch(positions) | source.extras(positions)
    if training:
        batch[POSITIONS] = list(positions)
    return batch


def _loader(rows: Examples | Inputs, args: Any, order: MixedEpochs | None = None) -> DataLoader[int]:
    """For training if there is an `order`, and otherwise for evaluation."""
    training = order is not None
    return DataLoader(
        Positions(len(rows if order is None else order), rows.lengths),
        batch_size=args.eval_batch_size,
        collate_fn=partial(_collate, rows, training),
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and torch.accelerator.is_available(),
        persistent_workers=training and args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
    )


class Loading:
    """The part of `IncrementalTrainerMixin` that matches labels by name, and mixes replay rows into the batches.
    A language model keeps the trainer's own data set, collator and order."""

    accelerator: Any
    args: Any
    model: Any
    data_collator: Any
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any
    _setting: Any
    _task: Any
    _train_batch_size: int
    _ends_idle = False

    def get_train_dataloader(self) -> DataLoader[Any]:
        task, self._ends_idle = self._task, False
        if task_type(self.model).is_language:
            dataset, collator = self._texts(self.train_dataset)
            with replaced(self, train_dataset=dataset, data_collator=collator):
                loader = super().get_train_dataloader()  # type: ignore[misc]
            batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
            if task is None or is_stream(dataset) or type(batches) is not BatchSampler:
                return loader
            order: Any = batches.sampler
            if type(order) is LengthGroupedSampler:
                # Its groups would depend on the number of processes.
                order = self._order(np.asarray(order.lengths), len(order))
            return self._dealt(loader, order, batches.batch_size)
        if task is None:
            return self.get_test_dataloader(self.train_dataset)
        order = self._order(task.rows.lengths, len(task.new))
        return self._dealt(_loader(task.rows, self.args, order), order, self._train_batch_size)

    def _order(self, lengths: np.ndarray, new: int) -> MixedEpochs:
        task, args = self._task, self.args
        step_rows = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        seed = (args.seed if args.data_seed is None else args.data_seed) + task.number - 1
        strategy = args.train_sampling_strategy
        # A regression or a tagger can learn worse from batches of one length.
        if strategy == "random" and task.kind.flag == "classification" and task.setting.config.sort_batches:
            strategy = "group_by_length"
        return MixedEpochs(lengths, new, task.draws, strategy, step_rows, seed)

    def _dealt(self, like: DataLoader[Any], order: Any, batch_size: int) -> DataLoader[Any]:
        batches = ShardedBatches(order, batch_size, self.args)
        if not len(batches):
            raise DataError(f"`dataloader_drop_last` leaves nothing of {len(order)} rows. Lower the batch size.")
        self._ends_idle = batches.ends_idle
        return loader_with(batches, like, self.accelerator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        if test_dataset is None:
            raise DataError("There are no rows to evaluate. Pass them as `eval_dataset`.")
        if task_type(self.model).is_language:
            dataset, collator = self._texts(test_dataset)
            with replaced(self, data_collator=collator):
                return super().get_test_dataloader(dataset)  # type: ignore[misc]
        source = dataset_rows(self.model, test_dataset, self.data_collator, self._setting())
        rows = labelled(self.model, source) if has_labels(source) else source
        if isinstance(rows, Examples) and (unknown := rows.labels().difference(rows.names)):
            logging.getLogger(__name__).warning(
                f"The model lacks the labels {quoted(sorted(unknown))}, and the loss leaves them out."
            )
        return self.accelerator.prepare(_loader(rows, self.args))

    def _texts(self, dataset: Any) -> tuple[Any, Any]:
        kind = task_type(self.model)
        assert isinstance(kind, LanguageTask)
        return tokenized(kind, dataset, self.model, self._setting().processor, self.data_collator)
