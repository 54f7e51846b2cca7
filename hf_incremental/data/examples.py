"""Model inputs together with their targets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_incremental.backend.distributed import gathered, sum_in_place
from hf_incremental.data import streams
from hf_incremental.data.digests import DatasetDigest
from hf_incremental.data.inference import Inference
from hf_incremental.data.inputs import Inputs, JoinedInputs, Record, SubsetInputs
from hf_incremental.data.objective import Objective
from hf_incremental.data.padding import Batch
from hf_incremental.data.sampling import fixed_seed
from hf_incremental.data.stored import StoredInputs
from hf_incremental.errors import IncrementalError
from hf_incremental.types import Collator, DatasetLike, Outputs


@dataclass
class FeaturesAndLosses:
    """Of each example, on the CPU."""

    features: Tensor
    losses: Tensor


@dataclass
class Examples:
    """Its batches are what the model's loss needs, for a model whose outputs are called `names`."""

    task_type: Objective
    inputs: Inputs
    targets: list[Any]
    names: list[str]

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def size(self) -> int:
        """Of the data set that these examples stand for."""
        return len(self)

    @property
    def lengths(self) -> np.ndarray:
        return self.inputs.lengths

    def batch(self, positions: Sequence[int]) -> Batch:
        batch = self.inputs.batch(positions)
        return batch | self.task_type.label_tensors([self.targets[at] for at in positions], self.names, batch)

    def only(self, positions: Sequence[int]) -> Examples:
        inputs = SubsetInputs(self.inputs, positions)
        return Examples(self.task_type, inputs, [self.targets[at] for at in positions], self.names)

    def without(self, positions: Collection[int]) -> Examples:
        return self.only(sorted(set(range(len(self))).difference(positions)))

    def then(self, other: Examples) -> Examples:
        inputs = JoinedInputs(self.inputs, other.inputs)
        return Examples(self.task_type, inputs, self.targets + other.targets, self.names)

    def records(self, positions: Sequence[int], task: int = 0, held_out: bool = False) -> list[Record]:
        """As a checkpoint stores them. Task 0 is what a model knew before its first task."""
        notes = {"task": task, "weight": 1.0, "held_out": held_out}
        return [
            record | notes | ({} if self.targets[at] == () else {"label": self.targets[at]})
            for at, record in zip(positions, self.inputs.records(positions), strict=True)
        ]

    def from_records(self, records: Sequence[Record]) -> Examples:
        """Stored examples, read the way that these are."""
        targets = [record.get("label", ()) for record in records]
        return Examples(self.task_type, StoredInputs(records, self.inputs), targets, self.names)

    @cached_property
    def digest(self) -> DatasetDigest:
        return DatasetDigest(self.inputs, self.task_type.contents(self.inputs, self.targets))

    def labels(self) -> set[str]:
        """Those that occur."""
        return {label for target in self.targets for label in self.task_type.labels_of(target)}

    def losses(self, batch: Batch) -> Tensor:
        return self.task_type.per_example_loss(self._outputs(batch), batch)

    @fixed_seed()
    def predictions(self, inference: Inference, description: str | None = None) -> list[Any]:
        predicted = self.task_type.predictions
        return inference.map(self.inputs, lambda batch: predicted(self._outputs(batch), batch), description)

    def self_labelled(self, inference: Inference) -> Examples:
        """With the model's own predictions as their targets."""
        return Examples(self.task_type, self.inputs, self.predictions(inference), self.task_type.names)

    @fixed_seed()
    def features_and_losses(self, inference: Inference, description: str | None = None) -> FeaturesAndLosses:
        task, model, outputs = self.task_type, inference.model, list[Outputs]()
        found = FeaturesAndLosses(torch.zeros(0), torch.zeros(len(self)))

        def take(positions: Tensor, batch: Batch) -> None:
            # The pass that gives the features usually gives the outputs too.
            with model.register_forward_hook(lambda _, __, output: outputs.append(output)):
                features = task.features(model, batch)
            if not len(found.features):
                found.features = streams.row_values(len(self), features.shape[1])
            found.features[positions] = features.float().cpu()
            found.losses[positions] = task.per_example_loss(
                outputs[-1] if outputs else self._outputs(batch), batch
            ).cpu()
            outputs.clear()

        inference.each_batch(self, take, description)
        # A process may have had no batch.
        width = max(gathered(found.features.shape[-1]))
        found.features = found.features if len(found.features) else torch.zeros(len(self), width)
        sum_in_place([found.features, found.losses])
        if not (found.losses.isfinite().all() and found.features.sum().isfinite()):
            raise IncrementalError(
                "The model's outputs on these rows are NaN or infinite. Check the rows, and lower the learning rate."
            )
        return found

    def _outputs(self, batch: Batch) -> Outputs:
        return self.task_type.outputs(self.task_type.model, batch)


@dataclass
class SampledExamples(Examples):
    """A sample of a data set that `Trainer`'s own loader serves, with `collator`."""

    dataset: DatasetLike
    collator: Collator
    items: dict[int, Any]
    """The sampled items, by their positions in `dataset`."""
    origins: list[int]
    """For each example, the position of its item. A packed item gives several examples."""
    dataset_size: int

    @property
    def size(self) -> int:
        return self.dataset_size

    def without(self, positions: Collection[int]) -> SampledExamples:
        """Their items leave the data set too."""
        kept, gone = super().without(positions), {self.origins[at] for at in positions}
        dataset = streams.without(self.dataset, {origin: self.items[origin] for origin in gone})
        return replace(self, inputs=kept.inputs, targets=kept.targets, dataset=dataset, items={}, origins=[])
