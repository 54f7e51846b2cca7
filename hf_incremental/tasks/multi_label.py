"""Any number of labels an example."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.labels import namer, require_labels
from hf_incremental.errors import DataError
from hf_incremental.ssfn.partial_labels import UNKNOWN_WEIGHT, unlabeled_positives
from hf_incremental.state import State
from hf_incremental.strategies.alignment.multi_label import MultiLabelAlignment
from hf_incremental.strategies.alignment.strategy import Alignment
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.distillation.losses import Divergence, sigmoid_divergence
from hf_incremental.strategies.pseudo_rehearsal.strategy import RandomReplay
from hf_incremental.strategies.pseudo_rehearsal.unlabeled import UnlabeledReplay, like_new_rows
from hf_incremental.tasks.f1 import F1Task, f1
from hf_incremental.tasks.sequence import SequenceTask, as_lists
from hf_incremental.types import DatasetLike, Outputs, Processor

# Adam's best rate rises as a model narrows, and a loss that is a mean over mostly absent labels needs all of it.
NARROW, NARROW_RATE = 512, 3e-4


def is_indicator(rows: Sequence[Any]) -> bool:
    """Whether rows are vectors of 0 and 1. A list of ids has no floats, and no id twice."""
    values = [value for row in rows for value in row]
    alike = len({len(row) for row in rows}) == 1 and all(value in (0, 1) for value in values)
    return alike and (any(isinstance(value, float) for value in values) or any(len(set(r)) < len(r) for r in rows))


class MultiLabel(F1Task, SequenceTask):
    name = "multi-label"
    problem_type = "multi_label_classification"
    file_target = "multi_label"
    decoder = "sigmoid"
    pipeline_options = ", top_k=None"
    min_steps, epoch_range = 80, (2, 5)

    def _methods(self) -> tuple[list[Strategy], Alignment, Divergence]:
        return (
            [UnlabeledReplay(like_new_rows), RandomReplay()],
            MultiLabelAlignment(unlabeled_positives, UNKNOWN_WEIGHT),
            sigmoid_divergence,
        )

    def training_defaults(
        self, dataset: DatasetLike, processor: Processor, state: State | None = None
    ) -> dict[str, float]:
        is_narrow = (
            self.model.main_input_name == "input_ids" and getattr(self.model.config, "hidden_size", math.inf) <= NARROW
        )
        return super().training_defaults(dataset, processor, state) | (
            {"learning_rate": NARROW_RATE} if is_narrow else {}
        )

    def targets(self, inputs: DatasetInputs, names: Sequence[str]) -> list[Any]:
        lists = as_lists(require_labels(inputs))
        if {tuple(row) for row in lists} == {(0, 1), (1, 0)} and isinstance(lists[0][0], int):
            raise DataError("Labels such as [1, 0] could be ids or a vector. Give names, or the floats [1.0, 0.0].")
        if is_indicator(lists):
            if len(lists[0]) < len(names):
                raise DataError(
                    f"The rows have vectors of {len(lists[0])} labels, and the model has {len(names)}. Give the labels "
                    "by name, or a place for each of the model's."
                )
            lists = [[index for index, value in enumerate(row) if value] for row in lists]
        name = namer(names)
        for position, row in enumerate(lists):
            if not all(isinstance(label, str) or (isinstance(label, int) and label >= 0) for label in row):
                raise DataError(f"Row {position} has the labels {row}. Expected names, ids, or a vector of 0 and 1.")
        return [sorted({label if isinstance(label, str) else name(label) for label in row}) for row in lists]

    def label_tensors(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Batch:
        return {"labels": torch.tensor([[float(name in target) for name in names] for target in map(set, targets)])}

    def per_example_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits = outputs["logits"].float()
        return functional.binary_cross_entropy_with_logits(logits, batch["labels"], reduction="none").mean(1)

    def answers(self, logits: Tensor) -> list[Any]:
        """The labels whose probability reaches one half, the likeliest first."""
        names, (values, ids) = self.names, logits.sort(1, descending=True)
        return [[names[id] for id in row[kept].tolist()] for row, kept in zip(ids, values >= 0, strict=True)]

    def metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
        """Accuracy counts examples whose labels are all right. F1 is over all pairs of an example and a label."""
        found, true = self._findings(predictions, targets)
        exact = sum(ours == theirs for ours, theirs in zip(found, true, strict=True))
        return {"accuracy": exact / len(true), "f1": f1(found, true)}

    def labels_of(self, target: Any) -> list[str]:
        return list(target)

    @classmethod
    def renamed(cls, target: Any, names: Mapping[str, str]) -> Any:
        return sorted({names.get(label, label) for label in target})

    def within(self, target: Any, known: Collection[str]) -> Any:
        return [label for label in target if label in known]
