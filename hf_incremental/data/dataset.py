"""The user's data set, as model inputs."""

from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import torch

from hf_incremental.data.collation import LABEL_KEYS, Collation, plain
from hf_incremental.data.encoding import Encoder
from hf_incremental.data.inputs import SCAN_ROWS, Inputs, Record
from hf_incremental.data.media import Media
from hf_incremental.data.padding import IGNORED, MASK, Batch, Padding, token_identity
from hf_incremental.data.stored import stored_identity
from hf_incremental.data.tokens import TokenStore
from hf_incremental.errors import DataError
from hf_incremental.types import Collator, DatasetLike, Model, Processor

# No more than these are in memory at once.
_FILES = 16


class DatasetInputs(Inputs):
    """A raw, tokenized or transformed `datasets.Dataset`, or any data set with a length, such as torch's.

    `labels` holds each row's label as given, except that a `ClassLabel` is spelled out; it is None without labels.
    `known` gives the start of an identity for a raw text's hash. Such texts are tokenized only by `load`.
    """

    def __init__(
        self,
        dataset: DatasetLike,
        model: Model,
        processor: Processor | None = None,
        collator: Collator | None = None,
        keep_columns: bool = False,
        known: Mapping[int, int] | None = None,
    ) -> None:
        if isinstance(dataset, Mapping | torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise DataError(f"Expected the rows of one split, got {type(dataset).__name__}.")
        if len(dataset) == 0:
            raise DataError("The data set has no rows.")
        self._dataset = _undecoded(dataset)
        self.padding = Padding.of(model, processor)
        self._collation = Collation(self._items([0])[0], model, processor, collator, keep_columns)
        self._encoder = self._collation.encoder
        self.label_names = list(getattr(dataset, "label_names", ()))
        self.processor = processor
        self.media = Media(self._dataset, self._collation, model, processor)
        self._tokens, self._text_hashes = TokenStore(SCAN_ROWS), array("Q")
        self.text_hashes = self._text_hashes
        self.labels, self.lengths = self._scan(known)
        self.max_tokens = self._encoder.max_tokens if self._encoder else None

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, positions: Sequence[int]) -> Batch:
        if max(positions) >= len(self._tokens):
            return self._collation.model_inputs(self._items(positions))
        batch = self.padding.join(self.unpadded(positions))
        return {key: values for key, values in batch.items() if key in self._collation.inputs}

    def unpadded(self, positions: Sequence[int]) -> list[Batch]:
        if max(positions, default=0) >= len(self._tokens):
            return super().unpadded(positions)
        return [self._tokens[position] for position in positions]

    @cached_property
    def identities(self) -> list[bytes]:
        """An image or a recording is known by its file, whatever a transform makes of it."""
        if not self.media.column:
            return super().identities
        chunks = (range(start, min(start + _FILES, len(self))) for start in range(0, len(self), _FILES))
        return [stored_identity(record) for chunk in chunks for record in self.media.records(chunk)]

    def extras(self, positions: Sequence[int]) -> Batch:
        return {key: self._collation(self._items(positions))[key] for key in self._extra_keys}

    @cached_property
    def _extra_keys(self) -> set[str]:
        first = {} if self._encoder else self._collation(self._items([0]))
        return {key for key, value in first.items() if value.ndim == 1} - self._collation.inputs

    def records(self, positions: Sequence[int]) -> list[Record]:
        """Images and audio as their bytes. Texts as the model's inputs, beside the text if it came untokenized."""
        if not positions:
            return []
        if self.media.column:
            return self.media.records(positions)
        records = super().records(positions)
        if self._encoder and not self._encoder.is_words:
            names = list(zip(("text", "text_pair"), self._encoder.columns, strict=False))
            for record, item in zip(records, self._items(positions), strict=True):
                record.update({name: item[column] for name, column in names})
        return records

    def decoded(self, kind: str, files: Sequence[bytes]) -> list[Batch]:
        return self.media.inputs(kind, files)

    def word_ids(self) -> list[list[int | None]] | None:
        """For a tagger's raw rows, the word that each token starts. Other tokens have None."""
        if not self._encoder:
            return None
        starts = range(0, len(self), SCAN_ROWS)
        chunks = (self._items(range(start, min(start + SCAN_ROWS, len(self)))) for start in starts)
        return [ids for items in chunks for ids in self._encoder.word_ids(items)]

    def word_count(self, position: int) -> int:
        assert self._encoder
        return len(self._encoder.words(self._items([position])[0]))

    def _items(self, positions: Sequence[int]) -> list[Any]:
        if hasattr(self._dataset, "__getitems__"):
            # A `Dataset` reads a range as one slice.
            return self._dataset.__getitems__(
                positions if isinstance(self._dataset, datasets.Dataset) else list(positions)
            )
        return [self._dataset[position] for position in positions]

    def _scan(self, known: Mapping[int, int] | None) -> tuple[list[Any] | None, np.ndarray]:
        labels: list[Any] = []
        lengths: list[int] = []
        identities: list[bytes] = []
        for start in range(0, len(self), SCAN_ROWS):
            items = self._items(range(start, min(start + SCAN_ROWS, len(self))))
            if self._encoder:
                self._require_inputs(items, start, self._encoder)
            if self._encoder and self._encoder.is_text:
                found = self._identified(items, start, known, self._encoder)
                lengths += [length for length, _ in found]
                identities += [identity for _, identity in found]
            else:
                lengths += map(_length, items)
            labels += self._collation.labels(items)
        if identities:
            self.identities = identities
        return self._named(labels) or None, np.array(lengths)

    def _identified(
        self, items: list[Any], start: int, known: Mapping[int, int] | None, encoder: Encoder
    ) -> list[tuple[int, bytes]]:
        """Each text's length and identity."""
        keys: list[int | None] = [None] * len(items)
        if known is not None and not encoder.is_words:
            hashes = list(map(encoder.text_hash, items))
            self._text_hashes.extend(hashes)
            keys = list(map(known.get, hashes))
        unknown = [item for item, key in zip(items, keys, strict=True) if key is None]
        tokens = encoder.tokens(unknown) if unknown else {"input_ids": []}
        if len(unknown) == len(items) and len(self._tokens) == start:
            self._tokens.add({key: rows for key, rows in tokens.items() if key in self._collation.inputs})
        found = ((len(ids), token_identity(ids)) for ids in tokens["input_ids"])
        return [next(found) if key is None else (0, key.to_bytes(8, "little")) for key in keys]

    def load(self, positions: Sequence[int]) -> None:
        waiting = [position for position in positions if not self.lengths[position]] if self.text_hashes else []
        for start in range(0, len(waiting), SCAN_ROWS):
            assert self._encoder
            chunk = waiting[start : start + SCAN_ROWS]
            for position, ids in zip(chunk, self._encoder.tokens(self._items(chunk))["input_ids"], strict=True):
                self.lengths[position], self.identities[position] = len(ids), token_identity(ids)

    @staticmethod
    def _require_inputs(items: list[Any], start: int, encoder: Encoder) -> None:
        for position, item in enumerate(items, start):
            for column in encoder.columns:
                kinds = (str, list) if encoder.is_words else str
                if item[column] is None or (encoder.is_text and not isinstance(item[column], kinds)):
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
            aligned = map(_aligns, labels, stored, strict=False)
            if isinstance(inner, datasets.ClassLabel) and (labels == stored or all(aligned)):
                self.label_names = list(inner.names)
                return [class_name(label, inner.names) for label in labels]
        return labels

    @property
    def columns(self) -> list[str]:
        first = self._items([0])[0]
        return list(first) if isinstance(first, Mapping) else []


def _aligns(tokens: Any, words: Any) -> bool:
    """Whether a row's tags for tokens are those of its words, with ignored ones between, and perhaps cut short."""
    if not (isinstance(tokens, list) and isinstance(words, list)):
        return False
    given = [tag for tag in tokens if tag != IGNORED]
    return given == words[: len(given)] and (IGNORED in tokens or len(given) == len(words))


def _undecoded(dataset: DatasetLike) -> DatasetLike:
    """Raw images and audio as they are stored. `datasets` needs torchcodec for audio, and the bytes are enough here."""
    is_arrays = isinstance(dataset, datasets.Dataset) and dataset.format["type"] not in (None, "custom")
    if is_arrays and isinstance(dataset.features.get("image"), datasets.Image):
        dataset = dataset if "pixel_values" in dataset.features else dataset.with_format(None)
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] is None:
        feature = dataset.features.get("audio")
        if isinstance(feature, datasets.Audio) and feature.decode:
            return dataset.cast_column("audio", datasets.Audio(decode=False))
    return dataset


def _length(item: Any) -> int:
    if not isinstance(item, Mapping):
        return 0
    return int(np.sum(plain(item[MASK]))) if MASK in item else len(item.get("input_ids", ()))


def class_name(label: Any, names: Sequence[str]) -> Any:
    if isinstance(label, list):
        return [class_name(one, names) for one in label]
    return None if label is None or label < 0 else names[label]
