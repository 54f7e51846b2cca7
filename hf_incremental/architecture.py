"""What kind of model this is, seen through a PEFT wrapper."""

import inspect
from typing import Any


def unwrapped(model: Any) -> Any:
    """The Transformers model, with any adapters inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_a(model: Any, suffix: str) -> bool:
    """Transformers names its classes by their task, such as "ForTokenClassification"."""
    return any(kind.__name__.endswith(suffix) for kind in type(unwrapped(model)).__mro__)


def is_tagger(model: Any) -> bool:
    return is_a(model, "ForTokenClassification")


def input_names(model: Any) -> set[str]:
    # From the class, since trainers replace an instance's `forward` with wrappers.
    return set(inspect.signature(type(unwrapped(model)).forward).parameters) - {"self"}


def has_been_trained(model: Any) -> bool:
    """Norms and biases start as constants, and any training makes their entries differ."""
    return any(values.ndim == 1 and bool(values.min() < values.max()) for values in model.parameters())
