"""The user's data set, stored replay rows, and both together, behind one interface."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import datasets
import numpy as np
import torch

from hf_incremental.errors import DataError
from hf_incremental.rows.collation import LABEL_KEYS, Collation, Collator, plain
from hf_incremental.rows.encoding import Encoder
from hf_incremental.rows.padding import MASK, Batch, Padding, identity, split, token_identity, trim

STORED_NOTES = ("label", "weight", "text", "text_pair")
_SCAN_ROWS = 256


class Rows(Protocol):
    lengths: np.ndarray
    """Positions in each row, or 0 where inputs have no length."""

    def __len__(self) -> int: ...

    def batch(self, positions: Sequence[int]) -> Batch:
        """Model inputs on the CPU, without labels."""


class DatasetRows:
    """A raw, tokenized or transformed `datasets.Dataset`, or any data set with a length, such as torch's.

    `labels` holds each row's label as given, except that a `ClassLabel` is spelled out; it is None without labels.
    """

    def __init__(
        self,
        dataset: Any,
        model: Any,
        processor: Any = None,
        collator: Collator | None = None,
        keep_columns: bool = False,
    ) -> None:
        if isinstance(dataset, Mapping | torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise DataError(
                f"Expected a data set with a length, got {type(dataset).__name__}. "
                "Pick one split, and load a stream with `Dataset.from_generator`."
            )
        if len(dataset) == 0:
            raise DataError("The data set has no rows.")
        self._dataset = _undecoded(dataset)
        self.padding = Padding.of(model, processor)
        self._collation = Collation(self._items([0])[0], model, processor, collator, keep_columns)
        self._encoder = self._collation.encoder
        self.label_names: list[str] = []
        """All names of a `ClassLabel`, with rows or not."""
        self._identities: list[bytes] = []
        self.labels, self.lengths = self._scan()

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, positions: Sequence[int]) -> Batch:
        collated = self._collation(self._items(positions))
        return trim({key: value for key, value in collated.items() if key in self._collation.inputs})

    def extras(self, positions: Sequence[int]) -> Batch:
        """What the rows carry for a custom loss, such as weights. Replay rows do not store it."""
        return {key: self._collation(self._items(positions))[key] for key in self._extra_keys}

    @cached_property
    def _extra_keys(self) -> set[str]:
        first = {} if self._encoder else self._collation(self._items([0]))
        return {key for key, value in first.items() if value.ndim == 1} - self._collation.inputs

    @cached_property
    def identities(self) -> list[bytes]:
        """A digest of each row's inputs."""
        if self._identities:
            return self._identities
        starts = range(0, len(self), _SCAN_ROWS)
        order = np.argsort(self.lengths, kind="stable").tolist()
        found = [identity(row) for start in starts for row in split(self.batch(order[start : start + _SCAN_ROWS]))]
        return [found[place] for place in np.argsort(order)]

    def texts(self, positions: Sequence[int]) -> dict[str, list[str]]:
        """The rows' "text" and "text_pair", where they came untokenized."""
        if self._encoder is None or not self._encoder.is_text:
            return {}
        items = self._items(positions)
        names = zip(("text", "text_pair"), self._encoder.columns, strict=False)
        return {name: [item[column] for item in items] for name, column in names}

    @property
    def cut(self) -> int:
        """How many texts fill the model's length, and so may have lost their end."""
        limit = self._encoder and self._encoder.max_tokens
        return int((self.lengths >= limit).sum()) if limit else 0

    def _items(self, positions: Sequence[int]) -> list[Any]:
        if hasattr(self._dataset, "__getitems__"):
            return self._dataset.__getitems__(list(positions))
        return [self._dataset[position] for position in positions]

    def _scan(self) -> tuple[list[Any] | None, np.ndarray]:
        labels: list[Any] = []
        lengths: list[int] = []
        for start in range(0, len(self), _SCAN_ROWS):
            items = self._items(range(start, min(start + _SCAN_ROWS, len(self))))
            if self._encoder:
                self._require_inputs(items, start, self._encoder)
            if self._encoder and self._encoder.is_text:
                texts = self._encoder.token_ids(items)
                lengths += map(len, texts)
                self._identities += map(token_identity, texts)
            else:
                lengths += map(_length, items)
            labels += self._collation.labels(items)
        return self._named(labels) or None, np.array(lengths)

    @staticmethod
    def _require_inputs(items: list[Any], start: int, encoder: Encoder) -> None:
        for position, item in enumerate(items, start):
            for column in encoder.columns:
                if item[column] is None or (encoder.is_text and not isinstance(item[column], str)):
                    raise DataError(f"Row {position} has {item[column]!r} in the column {column!r}. Fill or remove it.")

    def _named(self, labels: list[Any]) -> list[Any]:
        """Spell out a `ClassLabel`, unless a transform has turned it into other values."""
        if not isinstance(self._dataset, datasets.Dataset):
            return labels
        for column in (key for key in LABEL_KEYS if key in self._dataset.features):
            feature = self._dataset.features[column]
            stored = self._dataset.with_format("arrow", columns=[column])[:][column].to_pylist()
            labels = labels or stored
            inner = getattr(feature, "feature", feature)
            if isinstance(inner, datasets.ClassLabel) and labels == stored:
                self.label_names = list(inner.names)
                return [_class_name(label, inner.names) for label in labels]
        return labels

    @property
    def columns(self) -> list[str]:
        first = self._items([0])[0]
        return list(first) if isinstance(first, Mapping) else []


def _undecoded(dataset: Any) -> Any:
    """`datasets` needs torchcodec to decode audio, and the bytes are enough here."""
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] is None:
        feature = dataset.features.get("audio")
        if isinstance(feature, datasets.Audio) and feature.decode:
            return dataset.cast_column("audio", datasets.Audio(decode=False))
    return dataset


def _length(item: Any) -> int:
    if not isinstance(item, Mapping):
        return 0
    return int(np.sum(plain(item[MASK]))) if MASK in item else len(item.get("input_ids", ()))


def _class_name(label: Any, names: Sequence[str]) -> Any:
    if isinstance(label, list):
        return [_class_name(one, names) for one in label]
    return None if label is None or label < 0 else names[label]


class StoredRows:
    """Replay rows, whose columns other than `STORED_NOTES` are unpadded model inputs."""

    def __init__(self, table: datasets.Dataset, padding: Padding) -> None:
        inputs = table.remove_columns([name for name in STORED_NOTES if name in table.column_names])
        self.rows = [{key: torch.tensor(value) for key, value in row.items() if value is not None} for row in inputs]
        self._padding = padding
        self.lengths = np.array([_length(row) for row in self.rows], dtype=int)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, positions: Sequence[int]) -> Batch:
        return self._padding.join([self.rows[position] for position in positions])


class JoinedRows:
    """A task's new rows, followed by the replay rows."""

    def __init__(self, new: DatasetRows, old: StoredRows) -> None:
        self.new, self.old = new, old
        self.lengths = np.concatenate([new.lengths, old.lengths])

    def __len__(self) -> int:
        return len(self.new) + len(self.old)

    def batch(self, positions: Sequence[int]) -> Batch:
        if max(positions) < len(self.new):
            return self.new.batch(positions)
        return self.new.padding.join(list(self.unpadded(positions)))

    def extras(self, positions: Sequence[int]) -> Batch:
        """Replay rows get ones."""
        is_new = torch.tensor(positions) < len(self.new)
        found = self.new.extras([position if position < len(self.new) else 0 for position in positions])
        return {key: torch.where(is_new, value, torch.ones_like(value)) for key, value in found.items()}

    def unpadded(self, positions: Sequence[int]) -> Iterator[Batch]:
        count = len(self.new)
        wanted = [position for position in positions if position < count]
        fresh = iter(split(self.new.batch(wanted)) if wanted else [])
        return (next(fresh) if position < count else self.old.rows[position - count] for position in positions)
