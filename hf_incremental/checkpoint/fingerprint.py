"""Tell whether a state belongs to a model's weights."""

import hashlib
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hf_incremental.state import State
from hf_incremental.types import Model

# A cast to bfloat16 moves a norm by at most 0.4%, and one to float16 drops values below 6e-8.
_NORM_TOLERANCE, _LEAST_NORM = 0.01, 1e-3


def _entry(values: Tensor) -> str:
    # No cast changes a sign, while any training flips those of some weights near zero.
    signs = np.packbits(values.signbit().cpu().numpy())
    return f"{len(values)}:{hashlib.sha256(str(tuple(values.shape)).encode() + signs.tobytes()).hexdigest()[:12]}"


def _norm(values: Tensor) -> float:
    # Row by row, since one long sum in float32 stops growing.
    rows = torch.linalg.vector_norm(values.reshape(len(values), -1), dim=1, dtype=torch.float32)
    return float(f"{float(rows.cpu().double().norm().nan_to_num(-1, -1)):.5g}")


def _tensors(model: Model) -> dict[str, Tensor]:
    return {name: values for name, values in model.state_dict().items() if values.is_floating_point() and values.ndim}


def fingerprinted(state: State, model: Model) -> State:
    """With each tensor's length, digest and norm. Names are left out, since wrappers and releases change them."""
    norms = defaultdict(set)
    for name, values in _tensors(model).items():
        # PEFT keeps the head that an adapter's own replaces. It is never saved, and may be drawn anew at each load.
        if ".original_module." not in name:
            norms[_entry(values)].add(_norm(values))
    return replace(state, fingerprint=sorted(norms), norms={entry: sorted(norms[entry]) for entry in sorted(norms)})


def matches(model: Model, state: State) -> bool:
    """Whether the model still holds every tensor that it had. It may have gained adapters, labels and tokens."""
    present, known = defaultdict(list), set(state.fingerprint)
    for values in _tensors(model).values():
        present[_entry(values)].append(values)
    changed = [values for entry, group in present.items() if entry not in known for values in group]

    def holds(entry: str) -> bool:
        cut = (values[: int(entry.partition(":")[0])] for values in changed)
        norms = list(map(_norm, present.get(entry) or [values for values in cut if _entry(values) == entry]))
        tolerances = {"rel_tol": _NORM_TOLERANCE, "abs_tol": _LEAST_NORM}
        close = (any(math.isclose(one, norm, **tolerances) for one in norms) for norm in state.norms.get(entry, ()))
        return bool(norms) and all(close)

    return all(map(holds, known))
