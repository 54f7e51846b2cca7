"""The choices that shape an SSFN head, and the limits on its size."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from hf_incremental.errors import IncrementalError

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
PROBLEM_TYPES = (SINGLE_LABEL, MULTI_LABEL, REGRESSION)

#: Memory grows with the square of the nodes that are solved together, and time with their cube.
MAX_NODES = 16_384
MAX_LABELS = 10_000


@dataclass(frozen=True)
class SSFNSettings:
    """How an SSFN head learns. ``None`` leaves a choice to the head.

    Attributes:
        update: ``"exact"`` keeps summed statistics. ``"lwf"`` is the paper's Algorithm 1, and keeps weights only.
        num_layers: Random layers after the linear one.
        width: Random nodes in a layer; an upper bound while ``"lwf"`` estimates its own size.
        ridge: The penalty η, as a multiple of the mean squared length of a layer's features.
        forgetting_factor: The λ of ``"lwf"``. A larger one favours the old labels.
        constrained: Whether ``"lwf"`` fits its first task under the norm bound of equation 4, in place of a ridge.
        seed: Fixes the random matrices.
        baseline_input: Whether the last input is a good score by itself, which the ridge of ``"exact"`` is to spare.
    """

    update: str = "exact"
    num_layers: int | None = None
    width: int | None = None
    ridge: float | None = None
    forgetting_factor: float = 10.0
    constrained: bool = False
    seed: int = 0
    baseline_input: bool = False

    def __post_init__(self) -> None:
        rules = {
            "update": (self.update in ("exact", "lwf"), "'exact' or 'lwf'"),
            "num_layers": (self.num_layers is None or _is_count(self.num_layers, 0), "None or an integer of 0 or more"),
            "width": (self.width is None or _is_count(self.width, 1), "None or a positive integer"),
            "ridge": (self.ridge is None or _is_positive(self.ridge), "None or a positive number"),
            "forgetting_factor": (_is_positive(self.forgetting_factor), "a positive number"),
            "constrained": (not self.constrained or self.update == "lwf", "False unless `update` is 'lwf'"),
            "seed": (_is_count(self.seed, 0), "an integer of 0 or more"),
        }
        for name, (valid, expected) in rules.items():
            if not valid:
                raise IncrementalError(f"Expected `{name}` to be {expected}, but got {getattr(self, name)!r}.")
        check_nodes((self.width or 0) * (self.num_layers or 1 if self.update == "exact" else 1))


def check_nodes(nodes: int) -> None:
    """Refuse a head that is too wide, before any memory is spent on it."""
    if nodes > MAX_NODES:
        raise IncrementalError(
            f"An SSFN head solves for at most {MAX_NODES:,} nodes at once, but this one needs {nodes:,}. "
            "Lower `width` or `num_layers`."
        )


def check_label_count(count: int) -> None:
    """Refuse more labels than a head can hold."""
    if count > MAX_LABELS:
        raise IncrementalError(
            f"An SSFN head holds at most {MAX_LABELS:,} labels, but got {count:,}. "
            "Check that the label column holds labels and not ids, or split the labels between several heads."
        )


def _is_count(value: object, lowest: int) -> bool:
    return isinstance(value, Integral) and int(value) >= lowest


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
