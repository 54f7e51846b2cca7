"""What the task types share whose model ends in a head of named outputs."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn

from hf_incremental.architecture import is_ssfn
from hf_incremental.data import DatasetInputs, Inference, ListedInputs
from hf_incremental.data.changes import Changes, present_targets
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import has_labels, in_order, labels_after, model_labels
from hf_incremental.data.padding import Padding
from hf_incremental.data.sampling import sampled
from hf_incremental.data.streams import Spool, is_stream
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.head import displaced_labels, find_head
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.fisher.strategy import MAX_ROWS
from hf_incremental.strategies.pseudo_rehearsal.strategy import random_examples
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.label_ids import check_label_ids
from hf_incremental.types import DatasetLike, Processor

MAX_UNLABELED = 4096


class HeadTask(TaskType):
    has_head = has_labels = True
    target_column = "label"

    @property
    def names(self) -> list[str]:
        return model_labels(self.model)

    @abstractmethod
    def targets(self, inputs: DatasetInputs, names: Sequence[str]) -> list[Any]:
        """Each example's target, with its labels spelled out. An integer is an id among `names`."""

    def labelled(self, inputs: DatasetInputs) -> Examples:
        return Examples(self, inputs, self.targets(inputs, self.names), self.names)

    def _first_epochs(self, rows: int) -> dict[str, float]:
        """An encoder that was trained elsewhere gives its head little but what the old labels need. It takes about a
        thousand examples until a new label shows there."""
        return {"num_train_epochs": min(max(math.ceil(1000 / rows), self.epoch_range[0]), 5)}

    def output_layer(self) -> nn.Linear:
        return find_head(self.model)

    def encode(self, dataset: DatasetLike, processor: Processor | None) -> Examples:
        return self.labelled(self.inputs(dataset, processor))

    def training_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples:
        """Their `names` are those that the head is to have."""
        if not is_ssfn(self.model):
            find_head(self.model)
            dataset = self._reachable(dataset, context)
        # Tasks outside the ledger are recognised by their rows' tokens.
        inputs = self.inputs(dataset, context.processor, {} if context.ledger.unlisted else context.ledger.by_text())
        context.changes = Changes.of(self.labelled(inputs), context.previous, context.config)
        if not len(examples := context.changes.new):
            return examples
        if examples.task_type.has_labels:
            check_label_ids(context.changes, inputs, context)
        if is_ssfn(self.model):
            examples.names = [*self.names, *in_order(examples.labels().difference(self.names))]
            return examples
        if examples.task_type.has_labels:
            is_named = displaced_labels(self.model) is not None
            examples.names = labels_after(inputs, self.names, context.has_old, examples.labels(), is_named)
        if examples.task_type.metric == "accuracy" and len(examples.names) < 2:
            raise DataError(
                f"All rows have the label {examples.names[0]!r}, and a first task needs at least two labels."
            )
        return examples

    def old_examples(self, dataset: DatasetLike | None, context: TaskContext) -> Examples:
        if is_ssfn(self.model):
            raise IncrementalError("An SSFN head keeps all that it needs as it learns. There is nothing to prepare.")
        if not context.has_old:
            raise DataError("The model has learned nothing yet, so there is nothing to prepare. Teach it a task.")
        if dataset is None and context.self_labelled is not None:
            return context.self_labelled
        if dataset is None:
            return Examples(self, ListedInputs([], Padding.of(self.model, context.processor)), [], self.names)
        if not has_labels(inputs := self.inputs(dataset, context.processor)):
            return Examples(self, inputs, [], []).self_labelled(context.inference)
        context.changes = Changes.of(self.labelled(inputs), context.previous, context.config, again=True)
        if unknown := (examples := context.changes.new).labels().difference(context.learned):
            raise DataError(
                f"The rows have labels that the model has not learned: {quoted(sorted(unknown), 5)}. Its own are "
                f"{quoted(sorted(context.learned), 5)}. Prepare it on old rows only, with the labels spelled as it "
                "spells them."
            )
        return examples

    def unlabeled_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples | None:
        if is_ssfn(self.model) or not context.has_old:
            has = "An SSFN head keeps all that it needs" if is_ssfn(self.model) else "The model has learned nothing yet"
            raise IncrementalError(f"{has}, so unlabelled inputs are of no use. Leave them out.")
        inputs = self.inputs(Spool(dataset, MAX_UNLABELED) if is_stream(dataset) else dataset, context.processor)
        found = self.pseudo_labelled(inputs, sampled(len(inputs), MAX_UNLABELED), context.inference)
        # An output that has not been trained may win by chance.
        found.targets = [self.within(target, set(context.learned)) for target in found.targets]
        return found.only([at for at, target in enumerate(found.targets) if target is not None])

    def pseudo_labelled(self, inputs: DatasetInputs, positions: list[int], inference: Inference) -> Examples:
        """Some of the inputs, with the model's own predictions as their targets."""
        return Examples(self, inputs, [()] * len(inputs), []).only(positions).self_labelled(inference)

    def evaluation_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples | None:
        inputs, names = self.inputs(dataset, context.processor), context.examples.names
        if not has_labels(inputs):
            return None
        examples = Examples(self, inputs, self.targets(inputs, names), names)
        if context.previous and not context.config.restore_labels:
            examples.targets = present_targets(examples, context.previous, is_quiet=True)
        return examples.only([at for at, target in enumerate(examples.targets) if target is not None])

    def target_problem(self, targets: Sequence[Any], labels: Sequence[str]) -> str | None:
        if not all(isinstance(target, list) and list not in map(type, target) for target in targets):
            return "not a list"
        known = set(labels)
        return None if all(known.issuperset(self.labels_of(one)) for one in targets) else "not one of the manifest's"

    def _substitute(self, context: TaskContext) -> Examples:
        """For the Fisher information of old examples that are gone."""
        some = context.new.only(sampled(len(context.new), MAX_ROWS))
        return some.self_labelled(context.inference) if len(some) else random_examples(context, MAX_ROWS)
