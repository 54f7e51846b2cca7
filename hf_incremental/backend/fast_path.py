"""Run a model with less work, for the same result up to rounding."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from hf_incremental.backend.first_token import first_token_only
from hf_incremental.backend.kernels import Kernels
from hf_incremental.backend.private import is_compiled
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.types import Model

# Packed copies of a larger model's weights would take too much memory.
_PACKED_PARAMETERS = 2**29


class FastPath:
    """The CPU kernels and savings that `model` allows. Unless it is for `training`, no weight may change meanwhile."""

    def __init__(self, model: Model, training: bool) -> None:
        parameters = list(model.parameters())
        # A compiler makes its own optimisations, and would start again for these.
        is_plain = not (is_compiled(model) or is_sharded(model))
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


def fast_inference(model: Model) -> AbstractContextManager[None]:
    """A context for passes during which the weights stay as they are."""
    return FastPath(model, training=False)()
