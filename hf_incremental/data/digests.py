"""Recognise a set of rows from a record whose size does not depend on their number."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_incremental.data.inputs import Inputs

# Real data repeats its commonest rows, but not so large a share of a task.
OVERLAP = 0.25
_SIZE = np.uint64(2**48)


class DatasetDigest:
    """The same for the same inputs and targets, in any order and from any kind of data set."""

    def __init__(self, rows: Inputs, targets: Sequence[Any]) -> None:
        pairs = zip(rows.identities, targets, strict=True)
        self._hashes = [
            int.from_bytes(hashlib.sha256(key + json.dumps(target).encode()).digest()[:6]) for key, target in pairs
        ]
        self.digest = f"{sum(self._hashes) % int(_SIZE):012x}"

    def run_of(self, task: dict[str, Any]) -> Sequence[int]:
        """The positions of an earlier task's rows, if they stand together here."""
        sums, rows = np.cumsum([0, *self._hashes], dtype=np.uint64), task["rows"]
        if not (0 < rows < len(sums) and task["digest"]):
            return ()
        starts = ((sums[rows:] - sums[:-rows]) % _SIZE == int(task["digest"], 16)).nonzero()[0].tolist()
        return range(starts[0], starts[0] + rows) if starts else ()

    def share_of(self, task: dict[str, Any]) -> float:
        """An estimate of how much of an SSFN head's task of format 1, which kept a sample, is among these rows."""
        sample = {int(key, 16) for key in task.get("sample", "").split()}
        return len(sample.intersection(self._hashes)) / len(sample) if sample else 0.0
