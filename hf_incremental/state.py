"""What a checkpoint carries besides its weights."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, TypedDict

import datasets
from torch import Tensor

from hf_incremental.ledger import Ledger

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


def stamp(note: str | None) -> dict[str, str]:
    """What the history says of every change."""
    return {"date": datetime.now(UTC).date().isoformat()} | ({"note": note} if note else {})


def steps_of(tasks: list[dict[str, Any]], edits: list[dict[str, Any]]) -> list[str]:
    """Each change, in words that are the same whenever it was made."""
    parts = ([edit.get(key) for key in ("kind", "label", "to", "digest")] for edit in edits)
    return [*(task["digest"] for task in tasks), *map(json.dumps, parts)]


def former_names(edits: list[dict[str, Any]], labels: list[str]) -> dict[str, str | None]:
    """For each label that a model no longer has, the one that it has become, or None if it was retired."""
    names: dict[str, str | None] = {}
    for edit in (edit for edit in edits if "label" in edit):
        names = {old: edit.get("to") if now == edit["label"] else now for old, now in names.items()}
        names[edit["label"]] = edit.get("to")
    return {old: now for old, now in names.items() if old not in labels}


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
    ledger: Ledger = field(default_factory=Ledger, repr=False)
    edits: list[dict[str, Any]] = field(default_factory=list)
    """The changes that were no task. Each has its `kind`, and the number of tasks that it came `after`."""
    saved_id: str | None = field(default=None, init=False)
    """The manifest's, for a state that was read and has not been changed."""
    lineage: dict[str, Any] = field(default_factory=dict, init=False)
    """The base model, and the ids of earlier states. `attach` fills it in, also for a copy made by `replace`."""

    @property
    def id(self) -> str:
        """Written to the model's configuration, where it says that a state exists, and which."""
        parts = [self.fingerprint, self.labels, steps_of(self.tasks, self.edits)]
        return self.saved_id or (
            CALIBRATED + _digest(*parts, self.calibration) if self.calibration else _digest(*parts)
        )

    @property
    def version(self) -> str:
        """Changes with the weights or the statistics, but not with the names of labels."""
        return _digest(self.fingerprint, len(self.tasks))

    def edited(self, kind: str, note: str | None, **details: object) -> State:
        return replace(self, edits=[*self.edits, {"kind": kind, "after": len(self.tasks)} | stamp(note) | details])

    def former_names(self) -> dict[str, str | None]:
        return former_names(self.edits, self.labels)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
