"""The rows that a checkpoint stores."""

from collections.abc import Sequence
from functools import cached_property

import datasets
import numpy as np
import torch

from hf_incremental.data.inputs import Inputs, Record
from hf_incremental.data.media import KINDS
from hf_incremental.data.padding import Batch, length, token_identity

NOTES = ("label", "weight", "task", "held_out", "text", "text_pair")
"""The columns that are neither an unpadded model input, nor an image or audio file."""
_NOT_INPUTS = {*NOTES, *KINDS}


def table_of(records: Sequence[Record]) -> datasets.Dataset:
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
        if not all(record.get("input_ids") for record in self._records):
            return super().identities
        return [token_identity(record["input_ids"]) for record in self._records]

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
