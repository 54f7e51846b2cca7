"""Texts' tokens, kept from their first reading for the later passes."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from hf_incremental.data.padding import MASK, Batch

# Rows beyond so many tokens are tokenized again for each batch, so that memory stays bounded.
KEPT_TOKENS = 2**21


class TokenStore:
    """Holds the first rows of a data set, in chunks of `chunk_rows`."""

    def __init__(self, chunk_rows: int) -> None:
        self._chunk_rows, self._rows, self._tokens = chunk_rows, 0, 0
        self._chunks: list[tuple[list[int], Batch]] = []

    def add(self, columns: Mapping[str, Sequence[Sequence[int]]]) -> None:
        """The next chunk, as a tokenizer gives it without padding."""
        if self._tokens < KEPT_TOKENS:
            ends = np.cumsum([0, *map(len, columns["input_ids"])]).tolist()
            flat = {
                key: np.fromiter(chain.from_iterable(rows), np.int64) for key, rows in columns.items() if key != MASK
            }
            self._chunks.append((ends, {key: torch.from_numpy(values) for key, values in flat.items()}))
            self._rows, self._tokens = self._rows + len(ends) - 1, self._tokens + ends[-1]

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, position: int) -> Batch:
        chunk, place = divmod(position, self._chunk_rows)
        ends, flat = self._chunks[chunk]
        return {key: values[ends[place] : ends[place + 1]] for key, values in flat.items()}
