"""Rows together with their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hf_incremental.data import Batch, Inputs, JoinedInputs, SubsetInputs, for_each_row
from hf_incremental.data.sampling import fixed_seed
from hf_incremental.tasks.base import TaskType


@dataclass
class Examples:
    """Its batches hold "labels", for a model whose outputs are called `names`."""

    kind: TaskType
    rows: Inputs
    targets: list[Any]
    names: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> np.ndarray:
        return self.rows.lengths

    def batch(self, positions: Sequence[int]) -> Batch:
        batch = self.rows.batch(positions)
        return batch | {"labels": self.kind.tensor([self.targets[at] for at in positions], self.names, batch)}

    def only(self, positions: Sequence[int]) -> "Examples":
        return Examples(
            self.kind, SubsetInputs(self.rows, positions), [self.targets[at] for at in positions], self.names
        )

    def then(self, other: "Examples") -> "Examples":
        return Examples(self.kind, JoinedInputs(self.rows, other.rows), self.targets + other.targets, self.names)

    def contents(self) -> list[Any]:
        """What tells rows with the same inputs apart."""
        if self.kind.is_language:
            return [row["labels"].tolist() for row in self.rows.unpadded(range(len(self)))]
        return self.targets

    def labels(self) -> set[str]:
        """Those that occur."""
        return {label for target in self.targets for label in self.kind.labels_of(target)}

    def losses(self, model: Any, batch: Batch) -> Tensor:
        return self.kind.losses(self.kind.logits(model, batch), batch["labels"])

    @fixed_seed()
    def outcomes(self, model: Any, progress: str | None = None) -> list[Any]:
        kind, names = self.kind, self.kind.names(model)
        return for_each_row(
            model, self.rows, lambda batch: kind.outcomes(kind.logits(model, batch), batch, names), progress
        )
