"""Match the labels of rows to a model's outputs, by name."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from hf_incremental.data.dataset import DatasetInputs
from hf_incremental.errors import DataError
from hf_incremental.files.labels import MAX_LABELS
from hf_incremental.files.table import quoted
from hf_incremental.types import Model

logger = logging.getLogger(__name__)


def model_labels(model: Model) -> list[str]:
    """The names of a model's outputs, in order."""
    return [str(name) for _, name in sorted(model.config.id2label.items(), key=lambda item: int(item[0]))]


def placeholder(index: int) -> str:
    """The name that Transformers gives an output nobody has named."""
    return f"LABEL_{index}"


def is_placeholder(name: str) -> bool:
    return re.fullmatch(r"LABEL_\d+", name) is not None


def _is_id(name: str) -> bool:
    return is_placeholder(name) or name.isdecimal()


def namer(known: Sequence[str]) -> Callable[[int], str]:
    """From an id to its name. Unnamed outputs go by their number, also where some have no output or have lost it."""
    if all(name.isdecimal() for name in known) and list(known) != [str(index) for index in range(len(known))]:
        return partial(_ambiguous, known)
    if known and all(name.isdecimal() for name in known):
        return str
    named = [] if all(map(is_placeholder, known)) else known
    return lambda index: named[index] if index < len(named) else placeholder(int(index))


def _ambiguous(known: Sequence[str], index: int) -> str:
    raise DataError(
        f"The integer label {index} could be an id or a name, since the model's labels are called {quoted(known, 5)}. "
        "Give the labels as strings."
    )


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted, with whole numbers by their value, so that the labels 0 to n get the ids 0 to n."""
    return sorted(names, key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name))


def has_labels(rows: DatasetInputs) -> bool:
    """Test sets often fill their label column with None, -1 or -100."""
    return any(label is not None and not (isinstance(label, int) and label < 0) for label in rows.labels or ())


def require_labels(rows: DatasetInputs) -> list[Any]:
    """Each row's label, once it is certain that every row has one."""
    if rows.labels is None:
        raise DataError(
            f"The rows have no label column, only {rows.columns}. Rename the column with the labels to 'label'."
        )
    for position, label in enumerate(rows.labels):
        if label is None or label != label or (isinstance(label, str) and not label.strip()):
            raise DataError(f"Row {position} has no label. Fill it in, or remove the row.")
    return rows.labels


def single_labels(rows: DatasetInputs, known: Sequence[str]) -> list[str]:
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


def has_ids(rows: DatasetInputs) -> bool:
    """Whether the labels are numbers, and not names."""
    values = (value for label in require_labels(rows) for value in (label if isinstance(label, list) else [label]))
    return not any(isinstance(value, str) for value in values)


def labels_after(
    rows: DatasetInputs, known: Sequence[str], learned: bool, present: set[str], is_named: bool
) -> list[str]:
    """The outputs that a model needs for these rows, whose labels are `present`. Its own keep their places, unless
    none of them has either a meaning (`learned`) or a name. `is_named` says that the user has given the ids names."""
    given = require_labels(rows)
    if has_ids(rows):
        name, ids = namer(known), given[0] if isinstance(given[0], list) else given[:1]
        example = max((id for id in ids if isinstance(id, int)), default=-1)
        if learned and example >= 0 and not (is_named or _is_id(name(example))):
            logger.warning(
                f"Integer labels are the model's own ids, so {example} is {name(example)!r}. If the rows are numbered "
                "otherwise, give their labels by name."
            )
        ids = [int(label.removeprefix("LABEL_")) for label in present.difference(known) if _is_id(label)]
        if max(ids, default=0) >= MAX_LABELS:
            raise DataError(f"The rows have the label id {max(ids)}. Expected 0 to {MAX_LABELS - 1:,}.")
        return list(dict.fromkeys([*known, *map(name, range(len(known), max(ids, default=0) + 1)), *sorted(present)]))
    if not learned and all(map(is_placeholder, known)) and not present & set(known):
        # Keep a ClassLabel's numbering, as `Trainer` would.
        labels = list(rows.label_names) or in_order(present)
    else:
        new = present.difference(known)
        labels = [*known, *(name for name in rows.label_names or in_order(new) if name in new)]
        folded = {name.strip().casefold() for name in known}
        if alike := [name for name in in_order(new) if name.strip().casefold() in folded]:
            logger.warning(f"{quoted(alike, 5)} differ from known labels only by case or spaces, and are added as new.")
        elif new == present and (all(map(is_placeholder, known)) if learned else len(rows.label_names) == len(known)):
            logger.warning(
                f"Labels are matched by name, so {quoted(in_order(new), 5)} are added beside the model's "
                f"{quoted(known, 5)}. If they are the same labels, give the model these names first."
            )
    if len(labels) > MAX_LABELS:
        raise DataError(f"The model would have {len(labels):,} labels, over the limit of {MAX_LABELS:,}.")
    return labels
