"""Hard shut-off: zero the shut-off gradients, and tell when that alone keeps their weights in place."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from hf_incremental.backend.sharding import local
from hf_incremental.strategies.shutoff.pull_back import few_held_rows


def zeroing_hook(mask: Tensor, is_sparse: bool) -> Callable[[Tensor], None]:
    """For one parameter, as soon as its gradient is complete and while that is still in the cache."""
    rows = None if is_sparse else few_held_rows(mask)
    # A CPU multiplies by bytes twice as fast as by booleans.
    free = (~(mask if rows is None else mask[rows])).view(torch.uint8)

    def zero(parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        gradient = parameter.grad if is_sparse else local(parameter.grad)
        if rows is None:
            gradient.mul_(free)
        else:
            gradient.index_copy_(0, rows, gradient.index_select(0, rows).mul_(free))

    return zero


class Stillness:
    """Spares a CPU the pass that restores the shut-off weights, where an optimizer's step cannot have moved them.

    Without weight decay, Adam and SGD move a weight by exactly 0 if it has never had a gradient.
    """

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._anchors: list[Tensor] = []
        self._is_still: bool | None = None
        self._is_restored = False

    def watch(self, weights: Tensor, anchors: Tensor, mask: Tensor) -> None:
        """One shut-off weight of each tensor gives away a user's code that changes gradients or weights."""
        if not mask.is_cpu:
            # Looking would make the host wait for the accelerator, which takes longer than restoring.
            self._is_still = False
        elif mask[place := np.unravel_index(mask.numpy().argmax(), mask.shape)]:
            self._weights.append(weights[place])
            self._anchors.append(anchors[place])

    def before_step(self, optimizer: Optimizer | None) -> None:
        # Accelerate wraps it.
        inner: Optimizer | None = getattr(optimizer, "optimizer", optimizer)
        if inner is None or type(inner) not in (Adam, AdamW, SGD):
            self._is_still = False
        elif self._is_still is not False:
            # A resumed run, or one whose share has changed, may have momentum on the shut-off weights.
            is_fresh = self._is_still or not inner.state
            self._is_still = is_fresh and not any(group["weight_decay"] for group in inner.param_groups)

    def needs_restoring(self) -> bool:
        """After a step. The first always does, since the weights may have left their anchors before training."""
        if self._is_still and self._weights:
            self._is_still = torch.equal(torch.stack(self._weights), torch.stack(self._anchors))
        is_needed, self._is_restored = not (self._is_still and self._is_restored), True
        return is_needed
