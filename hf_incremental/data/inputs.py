"""The model inputs of a set of examples, wherever they come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from hf_incremental.data.padding import MASK, Batch, Padding, identity, length, split
from hf_incremental.data.sampling import fixed_seed
from hf_incremental.errors import DataError

SCAN_ROWS = 256
Record = dict[str, Any]


class Batchable(Protocol):
    @property
    def lengths(self) -> np.ndarray:
        """Positions in each row, or 0 where inputs have no length."""

    def __len__(self) -> int: ...

    def batch(self, positions: Sequence[int]) -> Batch:
        """Model inputs on the CPU."""


class Inputs(ABC):
    """Inputs that can be trained on and stored. Only a language model's batches hold their labels."""

    lengths: np.ndarray
    padding: Padding
    label_names: Sequence[str] = ()
    """All names of a `ClassLabel`, with examples or not."""
    max_tokens: int | None = None
    text_hashes: Sequence[int] = ()
    """Of each row's raw text, where rows are such."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def cut(self) -> int:
        """How many texts fill the model's length, and so may have lost their end."""
        return int((self.lengths >= self.max_tokens).sum()) if self.max_tokens else 0

    @abstractmethod
    def batch(self, positions: Sequence[int]) -> Batch: ...

    def unpadded(self, positions: Sequence[int]) -> list[Batch]:
        return split(self.batch(positions)) if len(positions) else []

    def load(self, positions: Sequence[int]) -> None:  # noqa: B027
        """Give these rows their lengths and whole identities, if they were passed over as known."""

    def extras(self, positions: Sequence[int]) -> Batch:
        """What the rows carry for a custom loss, such as weights. Replay rows do not store it."""
        return {}

    def decoded(self, kind: str, files: Sequence[bytes]) -> list[Batch]:
        """Stored images or audio as model inputs, made the way that these rows' are."""
        raise DataError(f"The checkpoint's replay rows hold {kind} files, which this task's rows do not.")

    def records(self, positions: Sequence[int]) -> list[Record]:
        """The rows as a checkpoint stores them."""
        return [
            {key: value.tolist() for key, value in row.items() if key != MASK or "input_ids" not in row}
            for row in self.unpadded(positions)
        ]

    @cached_property
    def identities(self) -> list[bytes]:
        """A digest of each row's inputs."""
        order = np.argsort(self.lengths, kind="stable").tolist()
        chunks = (order[start : start + SCAN_ROWS] for start in range(0, len(self), SCAN_ROWS))
        with fixed_seed():
            found = [identity(row) for chunk in chunks for row in self.unpadded(chunk)]
        return [found[place] for place in np.argsort(order)]


class ListedInputs(Inputs):
    """Unpadded rows in memory."""

    def __init__(self, rows: Sequence[Batch], padding: Padding) -> None:
        self.rows, self.padding = rows, padding
        self.lengths = np.array([length(row) for row in rows], dtype=int)

    def batch(self, positions: Sequence[int]) -> Batch:
        return self.padding.join(self.unpadded(positions))

    def unpadded(self, positions: Sequence[int]) -> list[Batch]:
        return [self.rows[position] for position in positions]


class SubsetInputs(Inputs):
    """The rows at `positions` of another source."""

    def __init__(self, source: Inputs, positions: Sequence[int]) -> None:
        self._source, self._positions = source, np.asarray(positions, dtype=int)
        self.lengths, self.padding = source.lengths[self._positions], source.padding
        self.label_names, self.max_tokens = source.label_names, source.max_tokens

    def _within(self, positions: Sequence[int]) -> list[int]:
        return self._positions[list(positions)].tolist()

    def batch(self, positions: Sequence[int]) -> Batch:
        return self._source.batch(self._within(positions))

    def unpadded(self, positions: Sequence[int]) -> list[Batch]:
        return self._source.unpadded(self._within(positions))

    def extras(self, positions: Sequence[int]) -> Batch:
        return self._source.extras(self._within(positions))

    def records(self, positions: Sequence[int]) -> list[Record]:
        return self._source.records(self._within(positions))

    def decoded(self, kind: str, files: Sequence[bytes]) -> list[Batch]:
        return self._source.decoded(kind, files)

    @cached_property
    def identities(self) -> list[bytes]:
        identities = self._source.identities
        return [identities[position] for position in self._positions.tolist()]


class JoinedInputs(Inputs):
    """A task's new rows, followed by older ones."""

    def __init__(self, new: Inputs, old: Inputs) -> None:
        self.new, self.old, self.padding = new, old, new.padding
        self.lengths = np.concatenate([new.lengths, old.lengths])

    def batch(self, positions: Sequence[int]) -> Batch:
        if max(positions) < len(self.new):
            return self.new.batch(positions)
        return self.padding.join(self.unpadded(positions))

    def extras(self, positions: Sequence[int]) -> Batch:
        """Old examples get ones, and so does the position −1."""
        is_new = torch.tensor([0 <= position < len(self.new) for position in positions])
        found = self.new.extras((torch.tensor(positions) * is_new).tolist())
        return {key: torch.where(is_new, value, torch.ones_like(value)) for key, value in found.items()}

    def unpadded(self, positions: Sequence[int]) -> list[Batch]:
        return self._from_both(positions, self.new.unpadded, self.old.unpadded)

    def records(self, positions: Sequence[int]) -> list[Record]:
        return self._from_both(positions, self.new.records, self.old.records)

    @cached_property
    def identities(self) -> list[bytes]:
        return self.new.identities + self.old.identities

    def _from_both(self, positions: Sequence[int], *getters: Callable[[list[int]], list[Any]]) -> list[Any]:
        count = len(self.new)
        new = iter(getters[0]([position for position in positions if position < count]))
        old = iter(getters[1]([position - count for position in positions if position >= count]))
        return [next(new if position < count else old) for position in positions]
