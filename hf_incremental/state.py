"""What a checkpoint carries besides its weights."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import datasets
from torch import Tensor


@dataclass
class State:
    method: str
    """Either "finetune" or "ssfn"."""
    task: str
    """The name of the task type."""
    labels: list[str]
    """Empty for a model without a head of labels."""
    settings: dict[str, Any]
    tasks: list[dict[str, Any]]
    fingerprint: list[str] = field(default_factory=list)
    ssfn: dict[str, Any] = field(default_factory=dict)
    """What an SSFN head needs besides its statistics."""
    norms: dict[str, list[float]] = field(default_factory=dict, repr=False)
    """Of the tensors behind each entry of the fingerprint."""
    importance: dict[str, Tensor] = field(default_factory=dict, repr=False)
    statistics: dict[str, Tensor] = field(default_factory=dict, repr=False)
    replay: datasets.Dataset | None = None
    lineage: dict[str, Any] = field(default_factory=dict, init=False)
    """The base model, and the ids of earlier states. `attach` fills it in, also for a copy made by `replace`."""

    @property
    def id(self) -> str:
        """Written to the model's configuration, where it says that a state exists, and which."""
        rows = [[task.get("digest") for task in self.tasks], self.ssfn.get("digests")]
        return hashlib.sha256(json.dumps([self.fingerprint, self.labels, rows]).encode()).hexdigest()[:16]
