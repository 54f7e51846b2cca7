"""The rows that a flag names, as the model's task type needs them."""

import argparse
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from hf_incremental.cli.arguments import filled
from hf_incremental.cli.summary import tell
from hf_incremental.config import check_range
from hf_incremental.data.collation import Collator
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.tasks import LanguageTask, task_type
from hf_incremental.tasks.texts import tokenized


def read_rows(
    source: str,
    arguments: argparse.Namespace,
    model: Any,
    processor: Any,
    known: Sequence[str],
    training: bool = False,
) -> tuple[Any, Collator | None]:
    """A data set, and its collator if it needs one of its own. `known` are the labels in the order of their ids."""
    kind = task_type(model)
    examples = read_examples(
        source,
        filled(ReadOptions, arguments),
        known_labels=known,
        target=kind.file_target,
        default_split="train" if training else "test",
        training=training,
    )
    tell(examples.notes)
    if not isinstance(kind, LanguageTask):
        return examples.rows, None
    if arguments.max_length is not None:
        check_range("--max-length", arguments.max_length, Integral, 4)
    return tokenized(kind, examples.rows, model, processor, None, arguments.max_length, examples.continuous)
