"""Choose the kind of task for a model, and read its rows."""

from collections.abc import Mapping
from typing import Any

from hf_incremental.checkpoint.state import State
from hf_incremental.data import DatasetInputs, Inputs
from hf_incremental.data.collation import Collator
from hf_incremental.data.labels import has_labels
from hf_incremental.data.streams import Spool, is_stream
from hf_incremental.errors import DataError
from hf_incremental.tasks import LanguageTask, task_type
from hf_incremental.tasks.texts import listed_rows, tokenized
from hf_incremental.trainer.classification import ClassificationTask
from hf_incremental.trainer.finetune import FinetuneTask
from hf_incremental.trainer.head_task import HeadTask
from hf_incremental.trainer.language import SAMPLE_ROWS, LanguageModelTask, sample_of
from hf_incremental.trainer.multi_output import MultiOutputTask
from hf_incremental.trainer.setting import Setting
from hf_incremental.trainer.tagging import TaggingTask

_HEAD_TASKS: dict[str, type[HeadTask]] = {
    "classification": ClassificationTask,
    "multi-label": MultiOutputTask,
    "regression": MultiOutputTask,
    "token-classification": TaggingTask,
}


def dataset_rows(
    model: Any, dataset: Any, collator: Collator | None, setting: Setting, training: bool = False
) -> DatasetInputs:
    """Of a stream, training reads as many rows as its steps can take."""
    if is_stream(dataset):
        steps = setting.args.max_steps if training else -1
        dataset = Spool(dataset, steps * setting.step_rows if steps > 0 else None)
    return DatasetInputs(dataset, model, setting.processor, collator, not setting.args.remove_unused_columns)


def new_task(model: Any, state: State | None, dataset: Any, collator: Collator, setting: Setting) -> FinetuneTask:
    if dataset is None and not setting.preparing:
        raise DataError("There is nothing to learn. Pass the rows as `train_dataset`.")
    kind = task_type(model)
    if isinstance(kind, LanguageTask):
        return LanguageModelTask(model, kind, state, dataset, collator, setting)
    rows = None if dataset is None else dataset_rows(model, dataset, collator, setting, training=True)
    kind = task_type(model, rows) if rows and has_labels(rows) else kind
    return _HEAD_TASKS[kind.flag](model, kind, state, rows, setting)


def evaluation_rows(model: Any, datasets: Any, collator: Collator, setting: Setting) -> list[Inputs]:
    """The labelled parts of an `eval_dataset`. A language model's are samples."""
    parts = [part for part in (datasets.values() if isinstance(datasets, Mapping) else [datasets]) if part is not None]
    kind = task_type(model)
    if not isinstance(kind, LanguageTask):
        return [rows for part in parts if has_labels(rows := dataset_rows(model, part, collator, setting))]
    found: list[Inputs] = []
    for part in parts:
        dataset, collate = tokenized(kind, part, model, setting.processor, collator)
        items = sample_of(dataset, SAMPLE_ROWS, 0)[1]
        found.append(
            listed_rows(kind, items, model, setting.processor, collate, not setting.args.remove_unused_columns)
        )
    return found
