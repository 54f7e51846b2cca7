"""What differs between task types: how targets are read, each row's loss, and how predictions are scored."""

from typing import Any

from hf_incremental.architecture import is_a, is_tagger, unwrapped
from hf_incremental.data import DatasetInputs, Inputs
from hf_incremental.data.collation import Collator
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import require_labels
from hf_incremental.data.streams import Spool, is_stream
from hf_incremental.errors import DataError
from hf_incremental.files.table import quoted
from hf_incremental.tasks.base import RowTask, TaskType
from hf_incremental.tasks.language import CausalLM, LanguageTask, MaskedLM, Seq2Seq
from hf_incremental.tasks.multi_label import MultiLabel, is_indicator
from hf_incremental.tasks.regression import Regression
from hf_incremental.tasks.single_label import SingleLabel
from hf_incremental.tasks.tagging import Tagging
from hf_incremental.tasks.texts import listed_rows, tokenized

__all__ = ["TASK_TYPES", "Examples", "LanguageTask", "RowTask", "TaskType", "labelled", "rows_of", "task_type"]

TASK_TYPES: tuple[TaskType, ...] = (
    SingleLabel(),
    MultiLabel(),
    Regression(),
    Tagging(),
    CausalLM(),
    MaskedLM(),
    Seq2Seq(),
)


def task_type(model: Any, rows: Any = None) -> TaskType:
    """The model's task type. Where a classifier does not say, `rows` decide."""
    if is_tagger(model):
        return Tagging()
    if is_a(model, "ForMaskedLM"):
        return MaskedLM()
    if unwrapped(model).can_generate():
        return Seq2Seq() if model.config.is_encoder_decoder else CausalLM()
    if model.config.problem_type:
        return next(kind for kind in TASK_TYPES if kind.problem_type == model.config.problem_type)
    # A stock head with one output is a regression. An SSFN head may know a single label.
    if model.config.num_labels == 1 and model.config.model_type != "ssfn":
        return Regression()
    if rows is None:
        return SingleLabel()
    labels = require_labels(rows)
    if not isinstance(labels[0], list):
        real = not model.config.id2label and any(isinstance(label, float) for label in labels)
        return Regression() if real else SingleLabel()
    real = any(isinstance(value, float) for row in labels for value in row)
    return Regression() if real and not is_indicator(labels) else MultiLabel()


def rows_of(
    model: Any, dataset: Any, processor: Any = None, collator: Collator | None = None, keep_columns: bool = False
) -> Inputs:
    """All rows of a data set, for a model of any task type."""
    if isinstance(kind := task_type(model), LanguageTask):
        dataset, collator = tokenized(kind, dataset, model, processor, collator)
        return listed_rows(kind, dataset, model, processor, collator, keep_columns)
    dataset = Spool(dataset, None) if is_stream(dataset) else dataset
    return DatasetInputs(dataset, model, processor, collator, keep_columns)


def labelled(model: Any, rows: Inputs, strict: bool = False) -> Examples:
    """With `strict`, a label for which the model has no output is an error."""
    kind = task_type(model, rows)
    found = Examples(kind, rows, kind.targets(rows, kind.names(model)), kind.names(model))
    if strict and (unknown := found.labels().difference(found.names)):
        raise DataError(
            f"The model has no outputs for the labels {quoted(sorted(unknown), 5)}. Call `add_labels` first."
        )
    return found
