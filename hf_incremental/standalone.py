"""The Fisher information and the replay buffer, for use with a stock `Trainer`."""

from contextlib import nullcontext
from typing import Any

import datasets
import torch
from torch import Tensor
from transformers import TrainingArguments

from hf_incremental.backend.distributed import distributed_context
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.data import Inference
from hf_incremental.data.examples import Examples
from hf_incremental.data.padding import split
from hf_incremental.data.stored import table_of
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.strategies.fisher.diagonal import fisher_of
from hf_incremental.strategies.replay.default_mix import CoreAndBorder
from hf_incremental.strategies.replay.memory import keep, still_valid
from hf_incremental.strategies.replay.selection import Selection
from hf_incremental.tasks import task_type, task_type_named
from hf_incremental.types import Collator, DatasetLike, Model, Processor


def compute_fisher(
    model: Model,
    dataset: DatasetLike,
    processing_class: Processor | None = None,
    data_collator: Collator | None = None,
    batch_size: int = 16,
    shared_by: TrainingArguments | None = None,
) -> dict[str, Tensor]:
    """The diagonal Fisher information: the mean over examples of each trainable weight's squared gradient.

    Args:
        model: Of any task type. An example's loss is the one that it gives for that example alone.
        dataset, processing_class, data_collator: As for `IncrementalTrainer`.
        batch_size: It only bounds the memory used.
        shared_by: The job's `TrainingArguments`, if every process calls this with the same model and data set. They
            then share the work.

    Returns:
        The values of each trainable parameter, by its name.

    Example:
        >>> importance = compute_fisher(model, old_rows, tokenizer)
    """
    if is_sharded(model):
        raise IncrementalError("A sharded model gives no gradient for each row. Compute this before it is sharded.")
    with distributed_context(shared_by) if shared_by else nullcontext():
        examples = _examples(model, dataset, processing_class, data_collator)
        return fisher_of(examples, range(len(examples)), batch_size)


class ReplayBuffer:
    """Examples of earlier tasks.

    Args:
        selection: The rule that chooses them. Where examples have no labels, its `per_label` is the total.
        rows: The `rows` of an earlier buffer, to go on from.

    Example:
        >>> buffer = ReplayBuffer(FractionalDataRetention(per_label=10))
        >>> buffer.update(model, old_rows, tokenizer)
        >>> Trainer(model, args, train_dataset=buffer.mix(model, new_rows, tokenizer), processing_class=tokenizer)
    """

    def __init__(self, selection: Selection | None = None, rows: datasets.Dataset | None = None) -> None:
        self.selection = selection or CoreAndBorder()
        self._records = [] if rows is None else rows.to_list()

    @property
    def rows(self) -> datasets.Dataset:
        """Each example's `label`, its `task`, the number of examples that it stands for (`weight`), and the model's
        inputs without padding, or an image's or a recording's bytes. One that is `held_out` is never trained on."""
        return table_of(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def update(
        self,
        model: Model,
        dataset: DatasetLike,
        processing_class: Processor | None = None,
        data_collator: Collator | None = None,
    ) -> None:
        """Store some of the examples that a model has just learned.

        Args:
            model, dataset, processing_class, data_collator: As for `IncrementalTrainer`.
        """
        new = _examples(model, dataset, processing_class, data_collator)
        stored, task = still_valid(self._records, new), 1 + max((one["task"] for one in self._records), default=0)
        examples = new.then(new.from_records(stored[0]))
        replayed, held = keep(self.selection, examples, examples.features_and_losses(Inference(model)), stored, task)
        self._records = replayed + held

    def mix(
        self,
        model: Model,
        dataset: DatasetLike,
        processing_class: Processor | None = None,
        data_collator: Collator | None = None,
    ) -> torch.utils.data.Dataset[dict[str, Any]]:
        """Join new examples and the stored ones. The buffer stays as it is.

        Args:
            model, dataset, processing_class, data_collator: As for `IncrementalTrainer`.

        Returns:
            One tokenized data set with the model's label ids, for a stock `Trainer`.
        """
        new = _examples(model, dataset, processing_class, data_collator)
        return _Mixed(new.then(new.from_records(still_valid(self._records, new)[0])))


def _examples(model: Model, dataset: DatasetLike, processor: Processor | None, collator: Collator | None) -> Examples:
    found = task_type(model, collator).encode(dataset, processor)
    if unknown := found.labels().difference(found.names):
        raise DataError(
            f"The model has no outputs for the labels {quoted(sorted(unknown), 5)}. Call `add_labels` first."
        )
    return found


class _Mixed(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, examples: Examples) -> None:
        self._examples, self._follows = examples, task_type_named(examples.task_type.name).targets_follow_tokens

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, position: int) -> dict[str, Any]:
        # A collator wants the same keys in every item, and joining adds those that the new or the stored ones lack.
        batch = self._examples.batch([position, 0, len(self) - 1])
        labels = {"labels": batch.pop("labels")[0]} if "labels" in batch and not self._follows else {}
        return {key: value.tolist() for key, value in (split(batch)[0] | labels).items()}
