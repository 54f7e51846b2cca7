"""Run a model with less work, for the same result up to rounding."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from hf_incremental.backend.first_token import first_token_only
from hf_incremental.backend.kernels import Kernels
from hf_incremental.backend.sharding import is_sharded

# Packed copies of a larger model's weights would take too much memory.
_PACKED_PARAMETERS = 2**29


class FastPath:
    """Those that `model` allows. Unless they are for `training`, no weight may change while they are in use."""

    def __init__(self, model: Any, training: bool) -> None:
        parameters = list(model.parameters())
        # A compiler finds its own shortcuts, and would start again for these.
        is_compiled = hasattr(model, "_orig_mod") or any(one._compiled_call_impl for one in model.modules())
        is_plain = not (is_compiled or is_sharded(model))
        self._first_token = first_token_only(model, training) if is_plain else None
        self._kernels = None
        if is_plain and all(parameter.is_cpu for parameter in parameters):
            packs = sum(parameter.numel() for parameter in parameters) <= _PACKED_PARAMETERS
            kinds = {getattr(getattr(one, "config", None), "model_type", None) for one in model.modules()}
            self._kernels = Kernels(kinds, training, packs)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._first_token:
                stack.enter_context(self._first_token())
            if self._kernels:
                stack.enter_context(self._kernels)
            yield


def fast_inference(model: Any) -> AbstractContextManager[None]:
    """A context for passes during which the weights stay as they are."""
    return FastPath(model, training=False)()
