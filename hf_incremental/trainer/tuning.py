"""Changes to how a model runs that last for one task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

# Beyond this length, eager attention's square matrices cost more than they save.
_EAGER_TOKENS = 512


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """A realigned head reads faint directions of its input, which the noise of dropout would drown."""
    rates = {module: module.p for module in model.modules() if isinstance(module, nn.Dropout)}
    for module in rates:
        module.p = 0.0
    try:
        yield
    finally:
        for module, rate in rates.items():
            module.p = rate


@contextmanager
def quickest_attention(model: Any, bfloat16: bool, longest: int) -> Iterator[None]:
    """On a CPU, the backward pass of torch's fused attention in bfloat16 takes longer than all the rest of a step."""
    fused = model.config._attn_implementation == "sdpa"
    switch = fused and bfloat16 and model.device.type == "cpu" and longest <= _EAGER_TOKENS
    if switch:
        model.set_attn_implementation("eager")
    try:
        yield
    finally:
        if switch:
            model.set_attn_implementation("sdpa")
