"""Streams of rows, and values for each row, in bounded memory."""

import hashlib
import math
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from datasets.utils.file_utils import xopen
from torch import Tensor

from hf_incremental.data.collation import LABEL_KEYS, plain
from hf_incremental.data.dataset import class_name
from hf_incremental.files.scratch import scratch_folder
from hf_incremental.types import DatasetLike

IN_MEMORY_BYTES = 2**27


def is_stream(dataset: DatasetLike) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset | datasets.IterableDataset)


def as_rows(inputs: DatasetLike) -> DatasetLike:
    """A list of texts as a data set."""
    if not isinstance(inputs, list | tuple | datasets.Column):
        return inputs
    rows = [{"text": item} if isinstance(item, str) else item for item in inputs]
    is_text = rows and all(isinstance(row, Mapping) and row.keys() == {"text"} for row in rows)
    return datasets.Dataset.from_list(rows) if is_text else rows


def row_values(*shape: int) -> Tensor:
    """Zeros, in a temporary file if they are many."""
    if 4 * math.prod(shape) <= IN_MEMORY_BYTES:
        return torch.zeros(shape)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


class _StoredAudio(datasets.Audio):
    """A stream's recordings as their files' bytes. `datasets` needs torchcodec even to pass those on."""

    def encode_example(self, value: Any) -> dict[str, Any]:
        cell = {"path": value} if isinstance(value, str) else value
        if not (isinstance(cell, Mapping) and (cell.get("bytes") or cell.get("path"))) or "array" in cell:
            return super().encode_example(value)
        return {"bytes": cell.get("bytes"), "path": cell.get("path")}


def _with_bytes(cell: Any) -> Any:
    """A streamed file's path may lead into an archive or to the Hub."""
    if not isinstance(cell, Mapping) or cell.get("bytes") or not cell.get("path"):
        return cell
    with xopen(cell["path"], "rb") as file:
        return {**cell, "bytes": file.read()}


class Spool(torch.utils.data.Dataset[Any]):
    """At most `limit` items of a stream, kept in a temporary file, since a task reads its rows several times."""

    def __init__(self, stream: DatasetLike, limit: int | None) -> None:
        features = getattr(stream, "features", None) or {}
        kinds = {key: getattr(features[key], "feature", features[key]) for key in LABEL_KEYS if key in features}
        classes = {key: kind.names for key, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}
        self.label_names: list[str] = next(iter(classes.values()), [])
        if has_audio := isinstance(features.get("audio"), datasets.Audio):
            stream = stream.cast_column("audio", _StoredAudio(decode=False))
        self._path, self._ends = scratch_folder() / "rows", array("q", [0])
        weakref.finalize(self, _remove, self._path, os.getpid())
        with self._path.open("wb") as file:
            for item in islice(stream, limit):
                if isinstance(item, Mapping):
                    item = {**item, **{key: class_name(plain(item[key]), names) for key, names in classes.items()}}
                pickle.dump(item | {"audio": _with_bytes(item["audio"])} if has_audio else item, file)
                self._ends.append(file.tell())

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, position: int) -> Any:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: list[int]) -> list[Any]:
        items = []
        with self._path.open("rb") as file:
            for position in positions:
                file.seek(self._ends[position])
                items.append(pickle.load(file))
        return items


def _remove(path: Path, owner: int) -> None:
    # A data loader's worker holds a copy of the spool.
    if os.getpid() == owner:
        path.unlink(missing_ok=True)


def content_of(item: Any) -> bytes:
    """A digest of a data set's item."""
    values = {key: plain(value) for key, value in item.items()} if isinstance(item, Mapping) else item
    return hashlib.sha256(repr(values).encode()).digest()


def _is_not_among(contents: set[bytes], item: Any) -> bool:
    return content_of(item) not in contents


class _Filtered(torch.utils.data.IterableDataset[Any]):
    def __init__(self, stream: DatasetLike, keeps: Callable[[Any], bool]) -> None:
        self._stream, self._keeps = stream, keeps

    def __iter__(self) -> Iterator[Any]:
        return filter(self._keeps, self._stream)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)


def without(dataset: DatasetLike, items: Mapping[int, Any]) -> DatasetLike:
    """The data set, less these items, given by their positions. A stream may shuffle, so its items go by content."""
    if not items:
        return dataset
    if is_stream(dataset):
        keeps = partial(_is_not_among, set(map(content_of, items.values())))
        return dataset.filter(keeps) if isinstance(dataset, datasets.IterableDataset) else _Filtered(dataset, keeps)
    kept = np.delete(np.arange(len(dataset)), list(items))
    if isinstance(dataset, datasets.Dataset):
        return dataset.select(kept, keep_in_memory=True)
    return torch.utils.data.Subset(dataset, kept.tolist())


def sample_of(dataset: DatasetLike, size: int, seed: int) -> dict[int, Any]:
    """Items by their positions, in random order. A stream gives its first."""
    if is_stream(dataset):
        return dict(enumerate(islice(dataset, size)))
    positions = np.random.default_rng(seed).choice(len(dataset), min(size, len(dataset)), replace=False).tolist()
    return {position: dataset[position] for position in positions}
