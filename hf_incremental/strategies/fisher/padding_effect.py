"""Keep rows of different lengths apart where padding would change their gradients.

It does with absolute positions and padding on the left, and with audio that is normalised over time.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_incremental.data import Batch, Batchable, inference_batches

Losses = Callable[[Tensor, Batch], Tensor]
"""Runs the model on a batch, given with its rows' positions, and returns one loss for each row."""

_TOLERANCE = 2e-5
_ROUNDING_STEPS = 4


def batchable_groups(model: nn.Module, rows: Batchable, losses: Losses, positions: Sequence[int]) -> list[list[int]]:
    """The positions, shortest first, in groups whose rows may share a batch."""
    order = sorted(map(int, positions), key=rows.lengths.__getitem__)
    lengths, firsts = np.unique(rows.lengths[order], return_index=True)
    if len(lengths) > 1:
        harmless = _same_when_padded(model, rows, losses, order[0], order[firsts[len(firsts) // 2]])
    else:
        # Of the inputs with no mask to give their length, only images are never padded.
        harmless = lengths[0] > 0 or "pixel_values" in rows.batch(order[:1])
    if harmless:
        return [order]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position in order:
        groups[tuple(value.shape for value in rows.batch([position]).values())].append(position)
    return list(groups.values())


class _Logits(TorchFunctionMode):
    """Keeps the output of the last linear layer, which still shows a change when a loss has rounded to zero."""

    last: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if function is functional.linear:
            self.last = output
        return output


@torch.no_grad()
def _same_when_padded(model: nn.Module, rows: Batchable, losses: Losses, short: int, long: int) -> bool:
    found = []
    for positions in ([short], [long, short]):
        chosen, batch = list(inference_batches(model, rows, positions))[-1]
        if len(chosen) < len(positions):
            return False
        with _Logits() as logits:
            loss = losses(chosen, batch)
        found.append((loss[-1], logits.last if logits.last is not None and len(logits.last) == len(chosen) else loss))
    (loss, alone), (padded_loss, padded) = found
    tolerance = max(_TOLERANCE, _ROUNDING_STEPS * torch.finfo(alone.dtype).eps)
    alone, padded = alone[-1], padded[-1]
    sides = [padded[: len(alone)], padded[-len(alone) :]] if alone.ndim == padded.ndim > 0 else [padded]
    comparable = [side for side in sides if side.shape == alone.shape]
    same_logits = not comparable or any(_close(alone, side, tolerance) for side in comparable)
    return same_logits and _close(loss, padded_loss, tolerance)


def _close(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    return bool((found - expected).float().norm() <= tolerance * expected.float().norm().clamp(min=1))
