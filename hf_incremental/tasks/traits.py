"""What a report or a model card says of a task type. These load no model, and its class would import torch."""

from typing import NamedTuple


class Traits(NamedTuple):
    """The attributes of `TaskType` of the same names."""

    has_labels: bool = False
    pipeline: str | None = None
    pipeline_options: str = ""


TRAITS = {
    "classification": Traits(True, "{}-classification"),
    "multi-label": Traits(True, "{}-classification", ", top_k=None"),
    "regression": Traits(False, "{}-classification"),
    "token-classification": Traits(True, "token-classification"),
    "causal-lm": Traits(False, "text-generation"),
    "masked-lm": Traits(False, "fill-mask"),
}
"""Registering a task type adds its own."""


def traits_named(name: str) -> Traits:
    return TRAITS.get(name, Traits())
