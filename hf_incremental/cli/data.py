"""The rows that a flag names, as the model's task type needs them."""

import argparse
from collections.abc import Sequence
from typing import Any

from hf_incremental.cli.arguments import filled
from hf_incremental.cli.summary import tell
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.tasks import task_type
from hf_incremental.types import Collator, Model, Processor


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
    )
    tell(examples.notes)
    return task.tokenized(examples.rows, processor, arguments.max_length, examples.continuous)
