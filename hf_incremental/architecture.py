"""Look inside a model, also through a PEFT wrapper."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from hf_incremental.types import Model


def unwrapped(model: Model) -> Any:
    """The Transformers model, with any adapters inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_a(model: Model, suffix: str | tuple[str, ...]) -> bool:
    """Transformers names its classes by their task, such as "ForTokenClassification"."""
    return any(one.__name__.endswith(suffix) for one in type(unwrapped(model)).__mro__)


def is_stock(model: Model) -> bool:
    return type(unwrapped(model)).__module__.startswith("transformers.")


def is_tagger(model: Model) -> bool:
    return is_a(model, "ForTokenClassification")


def input_names(model: Model) -> set[str]:
    # From the class, since trainers replace an instance's `forward` with wrappers.
    return set(inspect.signature(type(unwrapped(model)).forward).parameters) - {"self"}


def has_been_trained(model: Model) -> bool:
    """Norms and biases start as constants, and any training makes their entries differ."""
    return any(values.ndim == 1 and bool(values.min() < values.max()) for values in model.parameters())


@contextmanager
def inputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """A list that holds the layer's input in the latest forward pass."""
    seen: list[Tensor] = []

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = inputs[:1]

    with layer.register_forward_pre_hook(record):
        yield seen


def is_ssfn(model: Model) -> bool:
    return model.config.model_type == "ssfn"
