"""Each pass of a sharded model needs all processes. This lets them share out work that takes unequal numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from hf_incremental.architecture import unwrapped
from hf_incremental.backend.distributed import any_process, gathered, give_up_exchanges
from hf_incremental.backend.sharding import reshard


@contextmanager
def in_step(model: nn.Module, idle_pass: Callable[[], object]) -> Iterator[None]:
    """For passes without gradients. A process that has finished makes an `idle_pass` beside each of the others'."""
    is_passing = True

    def before(*_: object) -> None:
        nonlocal is_passing
        is_passing = any_process(True)

    def after(*_: object) -> None:
        nonlocal is_passing
        is_passing = False

    gathered(None)
    try:
        # FSDP must see its outermost module run first. That then stays whole, so `generate` may call the inner ones.
        idle_pass()
        inner, is_passing = unwrapped(model), False
        with inner.register_forward_pre_hook(before, prepend=True), inner.register_forward_hook(after):
            yield
    finally:
        if is_passing:
            # The others wait for a layer, and would not hear of the failure.
            give_up_exchanges()
        else:
            while any_process(False):
                idle_pass()
            # A backward pass prefetches the unit that ran before its own first, which must be the same everywhere.
            idle_pass()
            reshard(model)
