"""The rows that a flag names, as the model's task type needs them."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from tqdm.auto import tqdm

from hf_incremental.checkpoint.locate import attached, find_state
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.summary import tell
from hf_incremental.data.chat_template import has_template
from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, read_examples, stream_inputs
from hf_incremental.files.running_text import SUFFIXES
from hf_incremental.files.table import Item
from hf_incremental.serving.predictor import CHUNK_ROWS
from hf_incremental.serving.runtime import Description
from hf_incremental.tasks import task_type, task_type_named
from hf_incremental.types import Collator, DatasetLike, Model, Processor


def read_rows(
    source: str,
    arguments: argparse.Namespace,
    model: Model,
    processor: Processor,
    known: Sequence[str],
    training: bool = False,
) -> tuple[Any, Collator | None]:
    """A data set, and its collator if it needs one of its own. `known` are the labels in the order of their ids."""
    task = task_type(model)
    examples = read_examples(
        source,
        filled(ReadOptions, arguments),
        known_labels=known,
        target=task.file_target,
        default_split="train" if training else "test",
        training=training,
        templated=has_template(processor),
    )
    tell(examples.notes)
    remembered = state.settings.get("max_length") if (state := attached(model)) else None
    return task.tokenized(examples.rows, processor, arguments.max_length or remembered, examples.continuous)


def read_unlabeled(arguments: argparse.Namespace, model: Model, processor: Processor) -> DatasetLike | None:
    """Its columns are named as the labelled rows' are, unless it is plain text or a chat model's."""
    if not arguments.unlabeled:
        return None
    options, target = ReadOptions(encoding=arguments.encoding), task_type(model).file_target
    if Path(arguments.unlabeled).suffix.lower() not in SUFFIXES and (
        task_type(model).has_head or not has_template(processor)
    ):
        options = replace(options, text_column=arguments.text_column, text_pair_column=arguments.text_pair_column)
    if task_type(model).has_head:
        examples = read_examples(arguments.unlabeled, options, target=target, labelled=False)
        tell(examples.notes)
        return examples.rows
    with stream_inputs(arguments.unlabeled, options, target=target, templated=True) as stream:
        items = [item for chunk in stream for item in chunk.inputs]
    tell(stream.notes)
    if not items:
        raise DataError(f"{arguments.unlabeled} has no inputs. Check the file.")
    return items


def read_labelled(arguments: argparse.Namespace, model: Description) -> tuple[datasets.Dataset, list[Any]]:
    """The inputs and the labels of --data."""
    examples = read_examples(
        arguments.data,
        filled(ReadOptions, arguments),
        known_labels=model.labels if task_type_named(model.task).has_labels else [],
        target=model.file_target,
        default_split="test",
        training=False,
    )
    tell(examples.notes)
    return examples.rows.remove_columns("label"), examples.rows["label"][:]


def in_chunks(rows: datasets.Dataset, description: str) -> Iterator[list[Item]]:
    """With a progress bar. Images and recordings stay on disk until their turn."""
    with tqdm(total=len(rows), desc=description, unit="row", leave=False) as bar:
        for table in rows.with_format("arrow").iter(CHUNK_ROWS):
            yield table.to_pylist()
            bar.update(len(table))


def read_inputs(arguments: argparse.Namespace, model: Model) -> datasets.Dataset:
    """The rows of --data, of which the ledger needs only the inputs. Tasks that it lacks need their labels too."""
    state, task = find_state(model), task_type(model)
    read = partial(read_examples, arguments.data, filled(ReadOptions, arguments), target=task.file_target)
    try:
        examples = read(known_labels=task.names)
    except DataError:
        if not state or state.ledger.unlisted or arguments.data == "-":
            raise
        examples = read(labelled=False)
    tell(examples.notes)
    return examples.rows
