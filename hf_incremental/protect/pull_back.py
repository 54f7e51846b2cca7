"""Equation 8 for many tensors at once, in a few kernels and with bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# Each tensor starts a new block of the one mask, so a block has one β.
_BLOCK = 256
# So many weights are handled at once. On a CPU their rates then stay in the cache.
_CPU_WINDOW, _WINDOW = 2**18, 2**26
# 16-bit weights are pulled every so many steps, by as much, since their rounding takes several passes.
_ROUNDED_EVERY = 4
_LOST_BITS = {torch.bfloat16: 16, torch.float16: 13}
_GOLDEN = (5**0.5 - 1) / 2


def _flat(values: Tensor) -> Tensor:
    """In the order of memory, whatever the layout."""
    return values.as_strided((values.numel(),), (1,))


@dataclass
class _Window:
    """A range of the mask, and the pieces of tensors that lie in it."""

    mask: Tensor
    owners: Tensor
    pieces: list[tuple[int, slice]] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    anchors: list[Tensor] = field(default_factory=list)
    scratch: tuple[list[Tensor], ...] = field(default_factory=lambda: ([], [], []))
    """Each piece's place in each row of the scratch space."""


class HeldWeights:
    """Tensors of one device and precision. `anchors` and `masks` have their shapes."""

    def __init__(self, weights: Sequence[Tensor], anchors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
        like = weights[0]
        self._lost_bits = _LOST_BITS.get(like.dtype, 0)
        blocks = torch.tensor([-(-values.numel() // _BLOCK) for values in weights])
        mask = like.new_zeros(int(blocks.sum()), _BLOCK, dtype=torch.uint8)
        owners = torch.arange(len(weights)).repeat_interleave(blocks).to(like.device)[:, None]
        size = min(mask.numel(), _CPU_WINDOW if like.is_cpu else _WINDOW // (4 if self._lost_bits else 1))
        self._scratch = like.new_zeros(
            3 if self._lost_bits else 1, size, dtype=torch.promote_types(like.dtype, torch.float)
        )
        self._windows = list(map(_Window, mask.split(size // _BLOCK), owners.split(size // _BLOCK)))
        for index, start in enumerate(((blocks.cumsum(0) - blocks) * _BLOCK).tolist()):
            values, anchor = weights[index], anchors[index]
            mask.as_strided(values.shape, values.stride(), start).copy_(masks[index])
            anchor = anchor if anchor.stride() == values.stride() else torch.empty_like(values).copy_(anchor)
            done = 0
            while done < values.numel():
                number, place = divmod(start + done, size)
                window, piece = self._windows[number], slice(done, min(values.numel(), done + size - place))
                window.pieces.append((index, piece))
                window.weights.append(_flat(values)[piece])
                window.anchors.append(_flat(anchor)[piece])
                for places, row in zip(window.scratch, self._scratch, strict=False):
                    places.append(row[place : place + piece.stop - done])
                done = piece.stop

    def pull(self, betas: Tensor, steps_left: int) -> None:
        """w ← w − β(w − w_old) (eq. 8) on the shut-off weights, with a β for each tensor."""
        if self._lost_bits and steps_left % _ROUNDED_EVERY:
            return
        betas = betas.to(self._scratch)
        betas = 1 - (1 - betas) ** _ROUNDED_EVERY if self._lost_bits else betas
        for window in self._windows:
            rates = self._space(window).copy_(window.mask)
            rates.mul_(betas[window.owners])
            if self._lost_bits:
                self._pull_and_round(window, steps_left // _ROUNDED_EVERY)
            else:
                torch._foreach_lerp_(window.weights, window.anchors, window.scratch[0])

    def restore(self) -> None:
        """Eq. 8 with β = 1, which is exact in any precision."""
        for window in self._windows:
            torch._foreach_lerp_(window.weights, window.anchors, self._spread(window, window.mask))

    def zero(self, gradients: Sequence[Tensor | None]) -> None:
        """Zero the shut-off weights' gradients."""
        flat = [None if values is None else _flat(values) for values in gradients]
        for window in self._windows:
            pairs = zip(window.pieces, self._spread(window, window.mask ^ 1), strict=True)
            found = [(values[piece], free) for (at, piece), free in pairs if (values := flat[at]) is not None]
            if found:
                torch._foreach_mul_(*map(list, zip(*found, strict=True)))

    def _space(self, window: _Window, row: int = 0) -> Tensor:
        return self._scratch[row, : window.mask.numel()].view_as(window.mask)

    def _spread(self, window: _Window, mask: Tensor) -> list[Tensor]:
        """A mask's pieces in the weights' precision, which the fused operations need."""
        if not self._lost_bits:
            self._space(window).copy_(mask)
            return window.scratch[0]
        halves = self._scratch.view(window.weights[0].dtype)[0]
        halves[: mask.numel()].copy_(mask.flatten())
        return [halves.as_strided(place.shape, (1,), place.storage_offset()) for place in window.scratch[0]]

    def _pull_and_round(self, window: _Window, turn: int) -> None:
        """Rounding to the nearest would undo any move below half a unit in the last place. So the point at which it
        rounds up goes evenly through its range from turn to turn, which is right on average and needs no generator
        that the processes would have to share."""
        torch._foreach_copy_(window.scratch[1], window.weights)
        torch._foreach_copy_(window.scratch[2], window.anchors)
        bits = self._space(window, 1).lerp_(self._space(window, 2), self._space(window)).view(torch.int32)
        bits.add_(int((turn * _GOLDEN + 0.5) % 1 * 2**self._lost_bits)).bitwise_and_(-(2**self._lost_bits))
        torch._foreach_copy_(window.weights, window.scratch[1])
