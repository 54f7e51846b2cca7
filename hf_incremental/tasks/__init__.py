"""What differs between task types: how targets are read, how logits become answers, and how those are scored."""

from typing import Any

from hf_incremental.rows import DatasetRows
from hf_incremental.rows.labels import require_labels
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.multi_label import MultiLabel, is_indicator
from hf_incremental.tasks.regression import Regression
from hf_incremental.tasks.single_label import SingleLabel

TASK_TYPES: tuple[TaskType, ...] = (SingleLabel(), MultiLabel(), Regression())


def task_type(model: Any, rows: DatasetRows | None = None) -> TaskType:
    """The model's task type. For a model that has no outputs yet, `rows` decide."""
    if model.config.problem_type:
        return next(kind for kind in TASK_TYPES if kind.problem_type == model.config.problem_type)
    if rows is None or model.config.id2label:
        # A stock head with one output is a regression. An SSFN head may know a single label.
        return Regression() if model.config.num_labels == 1 and model.config.model_type != "ssfn" else SingleLabel()
    labels = require_labels(rows)
    if not isinstance(labels[0], list):
        return Regression() if any(isinstance(label, float) for label in labels) else SingleLabel()
    real = any(isinstance(value, float) for row in labels for value in row)
    return Regression() if real and not is_indicator(labels) else MultiLabel()
