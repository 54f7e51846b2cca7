"""Tell whether a state belongs to a model's weights."""

import hashlib
from typing import Any

import numpy as np
from torch import Tensor


def _entry(values: Tensor) -> str:
    # No cast changes a sign, while any training flips those of some weights near zero.
    signs = np.packbits(values.signbit().cpu().numpy())
    return f"{len(values)}:{hashlib.sha256(str(tuple(values.shape)).encode() + signs.tobytes()).hexdigest()[:12]}"


def _tensors(model: Any) -> dict[str, Tensor]:
    return {name: values for name, values in model.state_dict().items() if values.is_floating_point() and values.ndim}


def fingerprint(model: Any) -> list[str]:
    """Each tensor's length and digest. Names are left out, since wrappers and Transformers releases change them."""
    # PEFT keeps the head that an adapter's own replaces. It is never saved, and may be drawn anew at each load.
    return sorted({_entry(values) for name, values in _tensors(model).items() if ".original_module." not in name})


def matches(model: Any, stored: list[str]) -> bool:
    """Whether the model still holds every tensor that it had. It may have gained adapters, labels and tokens."""
    known = set(stored)
    present = {_entry(values): values for values in _tensors(model).values()}
    changed = [values for entry, values in present.items() if entry not in known]
    lengths = {entry: int(entry.partition(":")[0]) for entry in known - present.keys()}
    return all(any(_entry(values[:length]) == entry for values in changed) for entry, length in lengths.items())
