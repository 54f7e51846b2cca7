"""Match the labels of rows to a model's outputs, by name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_incremental.errors import DataError
from hf_incremental.files.labels import MAX_LABELS
from hf_incremental.rows.sources import LABEL_KEYS, DatasetRows


def model_labels(model: Any) -> list[str]:
    """The names of a model's outputs, in order."""
    return [str(name) for _, name in sorted(model.config.id2label.items(), key=lambda item: int(item[0]))]


def placeholder(index: int) -> str:
    """The name that Transformers gives an output nobody has named."""
    return f"LABEL_{index}"


def is_placeholder(name: str) -> bool:
    return re.fullmatch(r"LABEL_\d+", name) is not None


def namer(known: Sequence[str]) -> Callable[[int], str]:
    """From an id to its name. Unnamed outputs go by their number, also where some have no output or have lost it."""
    named = [] if all(map(is_placeholder, known)) else known
    return lambda index: named[index] if index < len(named) else placeholder(int(index))


def require_labels(rows: DatasetRows) -> list[Any]:
    """Each row's label, once it is certain that every row has one."""
    if rows.labels is None:
        raise DataError(
            f"The rows have no label column, only {rows.columns}. Rename the column with the labels to "
            f"{LABEL_KEYS[1]!r}."
        )
    for position, label in enumerate(rows.labels):
        if label is None or label != label or (isinstance(label, str) and not label.strip()):
            raise DataError(f"Row {position} has no label. Fill it in, or remove the row.")
    return rows.labels


def single_labels(rows: DatasetRows, known: Sequence[str]) -> list[str]:
    """One name a row. A bare integer is an id of the model, whose outputs are named `known`."""
    labels = require_labels(rows)
    kind = str if isinstance(labels[0], str) else int
    for position, label in enumerate(labels):
        if not isinstance(label, kind):
            raise DataError(
                f"Row {position} has the label {label!r}. Expected one label a row, all of them names or all of them "
                "integer ids."
            )
        if isinstance(label, int) and not 0 <= label < MAX_LABELS:
            raise DataError(f"Row {position} has the label id {label}. Expected 0 to {MAX_LABELS - 1:,}.")
    if kind is str:
        return labels
    return list(map(namer(known), labels))


def label_ids(model: Any, names: Sequence[str]) -> Tensor:
    ids = {name: index for index, name in enumerate(model_labels(model))}
    if unknown := sorted(set(names) - ids.keys()):
        raise DataError(f"The model has no outputs for the labels {unknown[:5]}. Call `add_labels` first.")
    return torch.tensor([ids[name] for name in names])


def labels_after(rows: DatasetRows, known: Sequence[str], learned: bool) -> list[str]:
    """The outputs that a model needs for these rows. Its present ones keep their places, unless none of them has
    either a meaning (`learned`) or a name."""
    if isinstance(require_labels(rows)[0], int):
        names = single_labels(rows, known)
        return list(
            dict.fromkeys(
                [*known, *map(placeholder, range(len(known), max(require_labels(rows)) + 1)), *sorted(set(names))]
            )
        )
    present = set(single_labels(rows, known))
    if not learned and all(map(is_placeholder, known)) and not present & set(known):
        # Keep a ClassLabel's numbering, as `Trainer` would.
        labels = rows.label_names or sorted(present)
    else:
        new = present.difference(known)
        labels = [*known, *(name for name in rows.label_names or sorted(new) if name in new)]
    if len(labels) > MAX_LABELS:
        raise DataError(f"The model would have {len(labels):,} labels, over the limit of {MAX_LABELS:,}.")
    return labels
