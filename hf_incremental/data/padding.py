"""Take padded batches apart into rows, and put rows from different sources together again."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_incremental.errors import DataError
from hf_incremental.types import Model, Processor

Batch = dict[str, Tensor]
MASK = "attention_mask"
SEGMENTS = "token_type_ids"
IGNORED = -100
"""The label that losses leave out."""


def _sequence_keys(batch: Batch) -> list[str]:
    """The inputs that hold one value for each position of the attention mask."""
    return [key for key, value in batch.items() if MASK in batch and value.shape[:2] == batch[MASK].shape]


def trim(batch: Batch) -> Batch:
    """Drop trailing positions that are padding in every row, as in data that was padded to a fixed length."""
    if MASK not in batch or not batch[MASK].any():
        return batch
    end = int(batch[MASK].any(0).nonzero().max()) + 1
    return batch | {key: batch[key][:, :end].contiguous() for key in _sequence_keys(batch)}


def split(batch: Batch) -> list[Batch]:
    """Each row's inputs, without padding."""
    sequences = _sequence_keys(batch)
    return [
        {key: value[row][batch[MASK][row].bool()] if key in sequences else value[row] for key, value in batch.items()}
        for row in range(len(next(iter(batch.values()))))
    ]


def length(row: Batch) -> int:
    return max(len(row.get(key, ())) for key in ("input_ids", "labels", MASK))


def spread(values: Sequence[Tensor], batch: Batch, fill: float) -> Tensor:
    """Values for each token of a batch's rows, at the places that those tokens have among its padding."""
    joined = torch.cat(list(values))
    mask = batch[MASK].bool() if MASK in batch else torch.ones_like(batch["input_ids"], dtype=torch.bool)
    padded = joined.new_full((*mask.shape, *joined.shape[1:]), fill)
    # Indexing by the mask would make the host wait for the device.
    return padded.masked_scatter_(mask.view(*mask.shape, *[1] * (joined.ndim - 1)), joined)


def unpadded(values: Tensor, batch: Batch) -> tuple[Tensor, ...]:
    """Each row's values for its own tokens, on the CPU."""
    mask = batch.get(MASK, torch.ones_like(batch["input_ids"])).bool()
    return values[mask].cpu().split(mask.sum(1).tolist())


def identity(row: Batch) -> bytes:
    """Equal for two rows exactly when the model sees the same example in them."""
    if "input_ids" in row:
        return token_identity(row["input_ids"].numpy())
    return hashlib.sha256(
        b"".join(row[key].double().numpy().tobytes() for key in sorted(row.keys() - {MASK}))
    ).digest()[:16]


def token_identity(ids: Any) -> bytes:
    return hashlib.sha256(np.asarray(ids, dtype="<i8").tobytes()).digest()[:16]


@dataclass(frozen=True)
class Padding:
    token: int = 0
    side: str = "right"

    @classmethod
    def of(cls, model: Model, processor: Processor) -> Padding:
        token = getattr(processor, "pad_token_id", None)
        if token is None:
            token = getattr(getattr(model, "config", None), "pad_token_id", None)
        return cls(token or 0, getattr(processor, "padding_side", "right"))

    def join(self, rows: Sequence[Mapping[str, Tensor]]) -> Batch:
        """The inverse of `split`."""
        segments = any(SEGMENTS in row for row in rows)
        rows = [self._complete(row, segments) for row in rows]
        if partial := {key for row in rows for key in row.keys() ^ rows[0].keys()}:
            raise DataError(
                f"The new rows and the checkpoint's replay rows differ in their inputs: only one side has "
                f"{sorted(partial)}. Give the new rows the same inputs as in earlier tasks, or set replay='none'."
            )
        return {key: self._pad(key, [row[key] for row in rows]) for key in rows[0]}

    def _pad(self, key: str, values: list[Tensor]) -> Tensor:
        if values[0].ndim == 0:
            return torch.stack(values)
        fill = {"input_ids": self.token, "labels": IGNORED}.get(key, 0)
        return pad_sequence(values, batch_first=True, padding_value=fill, padding_side=self.side)

    @staticmethod
    def _complete(row: Mapping[str, Tensor], segments: bool) -> Batch:
        """Spell out what a model assumes when a tokenizer's optional outputs are left out."""
        if "input_ids" not in row:
            return dict(row)
        ids = row["input_ids"]
        assumed = {MASK: torch.ones_like, **({SEGMENTS: torch.zeros_like} if segments else {})}
        return {key: fill(ids) for key, fill in assumed.items() if key not in row} | dict(row)
