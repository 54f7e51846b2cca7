"""From labels as users give them to the paper's target matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_incremental.errors import DataError
from hf_incremental.ssfn.settings import MULTI_LABEL, REGRESSION, check_label_count

#: For each row: a label's name, a list of names (multi-label), or one or more numbers (regression).
Targets = Sequence[Any] | Tensor


class Batch(NamedTuple):
    """Rows that wait to be learned. ``targets`` has a column for each of ``labels``."""

    features: Tensor
    labels: list[str]
    targets: Tensor


def target_matrix(targets: Targets, problem_type: str, known: Sequence[str]) -> tuple[list[str], Tensor]:
    """The names of the columns, and a row of 0/1 or real targets for each example.

    Regression outputs have no names in the data, and take the ``known`` ones by position.
    """
    if problem_type == REGRESSION:
        return _regression_matrix(targets, known)
    rows = [row if problem_type == MULTI_LABEL else [row] for row in targets]
    for row, given in zip(rows, targets, strict=True):
        if not isinstance(row, list | tuple | set) or not all(isinstance(name, str) for name in row):
            expected = "a list of label names" if problem_type == MULTI_LABEL else "a label's name"
            raise DataError(f"Expected {expected} for each row, but got {given!r}. Pass labels as strings.")
    labels = sorted({str(name) for row in rows for name in row})
    check_label_count(len(labels))
    column = {label: index for index, label in enumerate(labels)}
    matrix = torch.zeros(len(rows), len(labels), dtype=torch.float64)
    matrix[[index for index, row in enumerate(rows) for _ in row], [column[name] for row in rows for name in row]] = 1
    return labels, matrix


def _regression_matrix(targets: Targets, known: Sequence[str]) -> tuple[list[str], Tensor]:
    try:
        matrix = torch.as_tensor(targets, dtype=torch.float64, device="cpu").reshape(len(targets), -1)
    except (TypeError, ValueError) as error:
        raise DataError(f"Expected equally many numbers in each row of a regression target ({error}).") from error
    if not matrix.isfinite().all():
        raise DataError("Expected finite regression targets, but got NaN or infinity. Drop or repair those rows.")
    if known and len(known) != matrix.shape[1]:
        raise DataError(
            f"Expected {len(known)} regression targets a row, as learned before, but got {matrix.shape[1]}. "
            "Use a new head for other outputs."
        )
    return list(known) or [f"LABEL_{index}" for index in range(matrix.shape[1])], matrix


def join_batches(batches: Sequence[Batch], labels: Sequence[str]) -> tuple[Tensor, Tensor]:
    """The features and targets of all ``batches``, with a column of targets for each of ``labels``."""
    column = {label: index for index, label in enumerate(labels)}
    features = torch.cat([batch.features for batch in batches])
    targets = features.new_zeros(len(features), len(labels), dtype=torch.float64)
    for rows, batch in zip(targets.split([len(batch.features) for batch in batches]), batches, strict=True):
        rows[:, [column[label] for label in batch.labels]] = batch.targets
    return features, targets


def labels_of(batches: Sequence[Batch]) -> list[str]:
    """The labels that occur in ``batches``."""
    return list(dict.fromkeys(label for batch in batches for label in batch.labels))
