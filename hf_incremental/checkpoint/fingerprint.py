"""Tell whether a state belongs to a model's weights."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor


def _digest(values: Tensor) -> str:
    # No cast changes a sign, while any training flips those of some weights near zero.
    signs = np.packbits(values.signbit().cpu().numpy())
    return hashlib.sha256(str(tuple(values.shape)).encode() + signs.tobytes()).hexdigest()[:12]


def _tensors(model: Any) -> Iterator[Tensor]:
    return (values for values in model.state_dict().values() if values.is_floating_point() and values.ndim)


def fingerprint(model: Any) -> list[str]:
    """A digest of each tensor. Names are left out, since wrappers and Transformers releases change them."""
    return sorted({_digest(values) for values in _tensors(model)})


def matches(model: Any, stored: list[str], labels: int) -> bool:
    """Whether the model still holds every tensor that it had with `labels` labels. It may have gained adapters, and
    outputs for more labels."""
    present = set(fingerprint(model))
    present.update(_digest(values[:labels]) for values in _tensors(model) if len(values) == model.config.num_labels)
    return present.issuperset(stored)
