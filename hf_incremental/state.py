"""What a checkpoint carries besides its weights."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, TypedDict

import datasets
from torch import Tensor

CALIBRATED = "calibrated-"
"""Starts the id of a state that predictions depend on."""
STALE = (
    "The model has changed since it was calibrated, so its calibration is stale and is not applied: no row is "
    "rejected. Run `hf-incremental calibrate` again."
)


class RejectionRule(TypedDict):
    """The terms of `serving.calibration.ScopeScore`, and the score below which a row is rejected."""

    length_weight: float
    ceiling: float
    distance_weight: float
    threshold: float


class Calibration(TypedDict):
    version: str
    """That of the state it was fitted to."""
    temperature: float
    rule: RejectionRule | None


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
    layers: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """With an adapter or quantisation: which entries a merge would change, and how the linear layers respond."""
    importance: dict[str, Tensor] = field(default_factory=dict, repr=False)
    statistics: dict[str, Tensor] = field(default_factory=dict, repr=False)
    replay: datasets.Dataset | None = None
    calibration: Calibration | None = None
    """What `calibrate` fitted. It outlives the model that it was fitted to, so that it can be reported as stale."""
    lineage: dict[str, Any] = field(default_factory=dict, init=False)
    """The base model, and the ids of earlier states. `attach` fills it in, also for a copy made by `replace`."""

    @property
    def id(self) -> str:
        """Written to the model's configuration, where it says that a state exists, and which."""
        rows = [[task.get("digest") for task in self.tasks], self.ssfn.get("digests")]
        if self.calibration:
            return CALIBRATED + _digest(self.fingerprint, self.labels, rows, self.calibration)
        return _digest(self.fingerprint, self.labels, rows)

    @property
    def version(self) -> str:
        """Changes with the weights or the statistics, but not with the names of labels."""
        return _digest(self.fingerprint, len(self.tasks))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
