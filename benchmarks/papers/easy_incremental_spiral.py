"""Three classes in the plane, cut into six batches, and the paper's ten ways to learn those in turn."""

import argparse
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from easy_incremental_network import ADAM_RATE, Fit, Network, Recipe, fit, importance_after
from torch import Tensor

from hf_incremental import BorderControl, FractionalDataRetention, ReplayBuffer

CLASSES, BATCHES, ROWS = 3, 6, 900
TURNS, INNER_RADIUS, HALF_WIDTH = 0.3, 0.3, 0.5
COLOURS = np.array(["#0072b2", "#e69f00", "#009e73"])
LAYOUTS = ("strips", "patches", "rings")
HALVING_STEPS = 8
_REPLAY = {
    "FDR 10%": FractionalDataRetention(fraction=0.1),
    "FDR 20%": FractionalDataRetention(fraction=0.2),
    "BC k=5": BorderControl(top_k=5),
    "BC k=10": BorderControl(top_k=10),
}


class Method(NamedTuple):
    shutoff: bool
    rule: Any = None
    """Which rows are kept."""
    by_class: bool = False
    """Whether the rule is applied to each class of a batch apart."""


METHODS = {
    "No method": Method(False),
    "FS": Method(True),
    **{name: Method(False, rule) for name, rule in _REPLAY.items()},
    **{f"FS + {name}": Method(True, rule) for name, rule in _REPLAY.items()},
    # Beyond the ten rows. The paper's conclusion speaks of "border points for each of the learned classes".
    "FS + BC k=3 by class": Method(True, BorderControl(top_k=3), by_class=True),
    "FS + BC k=10 by class": Method(True, BorderControl(top_k=10), by_class=True),
    "FS + BC 20 a label": Method(True, BorderControl(per_label=20)),
}


@dataclass(frozen=True)
class Spiral:
    points: np.ndarray
    labels: np.ndarray
    batches: np.ndarray

    def rows(self, batch: int) -> Dataset:
        own = self.batches == batch
        return Dataset.from_dict({"points": self.points[own].tolist(), "label": self.labels[own].tolist()})


def spiral(layout: str, seed: int) -> Spiral:
    """Each batch has a sixth of each arm. Strips run along an arm and patches lie across it, both dealt at random.
    Rings are patches in order, from the centre outward."""
    random = np.random.default_rng(seed)
    labels, along, across = np.arange(ROWS) % CLASSES, random.uniform(0, 1, ROWS), random.uniform(-1, 1, ROWS)
    angles = 2 * np.pi * (labels / CLASSES + TURNS * along) + HALF_WIDTH * across
    points = (INNER_RADIUS + (1 - INNER_RADIUS) * along)[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    batches = np.empty(ROWS, int)
    for label in range(CLASSES):
        ranks = (across if layout == "strips" else along)[labels == label].argsort().argsort()
        order = np.arange(BATCHES) if layout == "rings" else random.permutation(BATCHES)
        batches[labels == label] = order[ranks * BATCHES // len(ranks)]
    return Spiral(points.astype(np.float32), labels, batches)


@dataclass(frozen=True)
class Stage:
    """A method after one batch. The next batch changes `model` and `buffer`."""

    batch: int
    model: Network
    buffer: ReplayBuffer | None
    fit: Fit
    accuracy: float
    """In percent, on all rows of the batches so far."""


def all_right(logits: Tensor, labels: Tensor) -> bool:
    return logits.argmax(1).equal(labels)


class Experiment:
    """All methods go on from the same fit of the first batch."""

    def __init__(self, layout: str, seed: int, options: argparse.Namespace) -> None:
        self.data = spiral(layout, seed)
        self._recipe = Recipe(options.optimizer, options.max_steps, HALVING_STEPS, all_right, options.adam_rate)
        self._first = Network(2, options.width, CLASSES, seed, options.bf16)
        self._first_fit = fit(self._first, self.data.rows(0).to_list(), self._recipe, None, "regularised")

    def stages(self, method: str) -> Iterator[Stage]:
        shutoff, rule, by_class = METHODS[method]
        model, result, importance = deepcopy(self._first), self._first_fit, None
        buffer = ReplayBuffer(rule) if rule else None
        for batch in range(BATCHES):
            rows = self.data.rows(batch)
            if batch:
                mixed = rows if buffer is None else buffer.mix(model, rows)
                result = fit(model, [mixed[i] for i in range(len(mixed))], self._recipe, importance, "regularised")
            if buffer is not None:
                for part in [[label] for label in range(CLASSES)] if by_class else [range(CLASSES)]:
                    buffer.update(model, rows.select(np.isin(rows["label"][:], part).nonzero()[0]))
            if shutoff and batch < BATCHES - 1:
                importance = importance_after(model, rows, importance)
            seen = self.data.batches <= batch
            right = model.outputs(self.data.points[seen]).argmax(1).numpy() == self.data.labels[seen]
            yield Stage(batch, model, buffer, result, 100 * right.mean())


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--output", type=Path, default=Path("outputs/easy_incremental"))
    flags.add_argument("--width", type=int, default=1000)
    flags.add_argument("--optimizer", choices=("sgd", "adam"), default="adam", help="sgd takes the paper's step size")
    flags.add_argument("--adam-rate", type=float, default=ADAM_RATE)
    flags.add_argument("--max-steps", type=int, default=1000, help="for each batch")
    flags.add_argument("--bf16", action="store_true", help="multiply the wide layers in bfloat16")
    return flags
