"""Recognise rows that a model has learned, from a record whose size does not depend on their number."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from hf_incremental.data.inputs import Inputs

LEARNED, REMOVED = "learned", "removed"
SAMPLE_ROWS = 16
# Real data repeats its commonest rows, but not so large a share of a task.
OVERLAP = 0.25


class DatasetDigest:
    """The same for the same inputs and targets, in any order and from any kind of data set."""

    def __init__(self, rows: Inputs, targets: Sequence[Any]) -> None:
        pairs = zip(rows.identities, targets, strict=True)
        hashes = [
            int.from_bytes(hashlib.sha256(key + json.dumps(target).encode()).digest()[:6]) for key, target in pairs
        ]
        self.digest = f"{sum(hashes) % 2**48:012x}"
        self._hashes = set(hashes)

    def record(self) -> dict[str, Any]:
        """The smallest hashes are a uniform sample of the rows."""
        return {"digest": self.digest, "sample": " ".join(f"{key:x}" for key in sorted(self._hashes)[:SAMPLE_ROWS])}

    def share_of(self, task: dict[str, Any]) -> float:
        """An estimate of how much of an earlier task is among these rows."""
        sample = task["sample"].split()
        return sum(int(key, 16) in self._hashes for key in sample) / len(sample)
