"""A classifier that has no `problem_type` yet. Its first examples decide."""

from hf_incremental.data import DatasetInputs
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import require_labels
from hf_incremental.tasks.multi_label import MultiLabel, is_indicator
from hf_incremental.tasks.regression import Regression
from hf_incremental.tasks.sequence import is_classifier
from hf_incremental.tasks.single_label import SingleLabel
from hf_incremental.types import Model


class Undeclared(SingleLabel):
    @classmethod
    def matches(cls, model: Model) -> bool:
        return is_classifier(model)

    def labelled(self, inputs: DatasetInputs) -> Examples:
        labels = require_labels(inputs)
        if isinstance(labels[0], list):
            is_real = any(isinstance(value, float) for row in labels for value in row) and not is_indicator(labels)
        else:
            is_real = not self.names and any(isinstance(label, float) for label in labels)
        found = Regression if is_real else MultiLabel if isinstance(labels[0], list) else SingleLabel
        return found(self.model, self.collator, self.keep_columns).labelled(inputs)
