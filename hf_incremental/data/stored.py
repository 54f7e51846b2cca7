"""The rows that a checkpoint stores."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import datasets
import numpy as np
import torch

from hf_incremental.data.inputs import Inputs, Record
from hf_incremental.data.media import KINDS
from hf_incremental.data.padding import Batch, identity, length, token_identity
from hf_incremental.files.metadata import without_metadata

NOTES = ("label", "weight", "task", "held_out", "text", "text_pair", "file_hash")
"""The columns that are neither an unpadded model input, nor an image or audio file."""
_NOT_INPUTS = {*NOTES, *KINDS}


def stored_identity(record: Record) -> bytes:
    if record.get("file_hash"):
        return bytes.fromhex(record["file_hash"])
    if file := next(filter(None, map(record.get, KINDS)), None):
        return hashlib.sha256(file).digest()[:16]
    if record.get("input_ids"):
        return token_identity(record["input_ids"])
    return identity({key: torch.tensor(value) for key, value in _inputs(record).items()})


def _storable(record: Record) -> Record:
    """A file loses its metadata, and is still known by the hash of what the user gave."""
    files = {
        kind: without_metadata(kind, record[kind]) for kind in KINDS if record.get(kind) and not record.get("file_hash")
    }
    return record | files | {"file_hash": stored_identity(record).hex()} if files else record


def table_of(records: Sequence[Record]) -> datasets.Dataset:
    records = list(map(_storable, records))
    columns = dict.fromkeys(key for record in records for key in record)
    return datasets.Dataset.from_dict({key: [record.get(key) for record in records] for key in columns})


def _inputs(record: Record) -> Record:
    return {key: value for key, value in record.items() if value is not None and key not in _NOT_INPUTS}


class StoredInputs(Inputs):
    """Records, to be batched with the rows of `beside`. Images and audio are decoded only when they are asked for."""

    def __init__(self, records: Sequence[Record], beside: Inputs) -> None:
        self._records, self._beside, self.padding = records, beside, beside.padding
        self.lengths = np.array([length(_inputs(record)) for record in records], dtype=int)

    @cached_property
    def identities(self) -> list[bytes]:
        return list(map(stored_identity, self._records))

    def batch(self, positions: Sequence[int]) -> Batch:
        return self.padding.join(self.unpadded(positions))

    def unpadded(self, positions: Sequence[int]) -> list[Batch]:
        rows = {
            position: {key: torch.tensor(value) for key, value in _inputs(self._records[position]).items()}
            for position in positions
        }
        for kind in KINDS:
            if files := [position for position in rows if self._records[position].get(kind)]:
                decoded = self._beside.decoded(kind, [self._records[position][kind] for position in files])
                rows.update(zip(files, decoded, strict=True))
        return [rows[position] for position in positions]

    def records(self, positions: Sequence[int]) -> list[Record]:
        return [dict(self._records[position]) for position in positions]
