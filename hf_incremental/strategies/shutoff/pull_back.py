"""Equation 8 for many tensors at once, in a few kernels and with bounded memory."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_incremental.backend.private import foreach

# Each tensor starts a new block of the one mask, so a block has one β.
_BLOCK = 256
# So many weights are handled at once. On a CPU their rates then stay in the cache.
_CPU_WINDOW, _WINDOW = 2**18, 2**26
# 16-bit weights are pulled every so many steps, by as much, since their rounding takes several passes.
_ROUNDED_EVERY = 4
_LOST_BITS = {torch.bfloat16: 16, torch.float16: 13}
_TABLE_ROWS, _TABLE_SHARE = 4096, 0.25
_GOLDEN = (5**0.5 - 1) / 2


def _flat(values: Tensor) -> Tensor:
    """In the order of memory, whatever the layout."""
    return values.as_strided((values.numel(),), (1,))


def few_held_rows(mask: Tensor) -> Tensor | None:
    """Those of a table that has few, so that the others are worth passing over."""
    # On an accelerator, the further kernels would take longer than the pass that they save.
    if not (mask.is_cpu and mask.ndim == 2 and len(mask) >= _TABLE_ROWS):
        return None
    rows = mask.any(1).nonzero()[:, 0]
    return rows if 0 < len(rows) <= _TABLE_SHARE * len(mask) else None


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


class _Table(NamedTuple):
    """A matrix with few held rows, as an embedding table is. Only a `copy` of those is worked on."""

    whole: Tensor
    rows: Tensor
    copy: Tensor


@contextmanager
def _copied(tables: Collection[_Table]) -> Iterator[None]:
    for whole, rows, copy in tables:
        torch.index_select(whole, 0, rows, out=copy)
    yield
    for whole, rows, copy in tables:
        whole.index_copy_(0, rows, copy)


class HeldWeights:
    """Tensors of one device and precision. `anchors` and `masks` have their shapes."""

    def __init__(self, weights: Sequence[Tensor], anchors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
        weights, anchors, masks = list(weights), list(anchors), list(masks)
        self._tables: dict[int, _Table] = {}
        for index, held in enumerate(masks):
            if (rows := few_held_rows(held)) is not None:
                self._tables[index] = _Table(weights[index], rows, weights[index][rows])
                weights[index], anchors[index], masks[index] = (
                    self._tables[index].copy,
                    anchors[index][rows],
                    held[rows],
                )
        like = weights[0]
        self._lost_bits = _LOST_BITS.get(like.dtype, 0)
        blocks = torch.tensor([-(-values.numel() // _BLOCK) for values in weights])
        mask = like.new_zeros(int(blocks.sum()), _BLOCK, dtype=torch.uint8)
        owners = torch.arange(len(weights)).repeat_interleave(blocks).to(like.device)[:, None]
        size = min(mask.numel(), _CPU_WINDOW if like.is_cpu else _WINDOW // (4 if self._lost_bits else 1))
        self._scratch = like.new_zeros(
            3 if self._lost_bits else 1, size, dtype=torch.promote_types(like.dtype, torch.float)
        )
        self._windows = list(map(_Window, mask.split(size // _BLOCK), owners.split(size // _BLOCK), strict=True))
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
        with _copied(self._tables.values()):
            for window in self._windows:
                rates = self._space(window).copy_(window.mask)
                rates.mul_(betas[window.owners])
                if self._lost_bits:
                    self._pull_and_round(window, steps_left // _ROUNDED_EVERY)
                else:
                    foreach("lerp_", window.weights, window.anchors, window.scratch[0])

    def restore(self) -> None:
        """Eq. 8 with β = 1, which is exact in any precision."""
        with _copied(self._tables.values()):
            for window in self._windows:
                foreach("lerp_", window.weights, window.anchors, self._spread(window, window.mask))

    def zero(self, gradients: Sequence[Tensor | None]) -> None:
        """Zero the shut-off weights' gradients."""
        present = {at: values for at, values in enumerate(gradients) if values is not None}
        tables = {at: table._replace(whole=present[at]) for at, table in self._tables.items() if at in present}
        flat = {at: _flat(tables[at].copy if at in tables else values) for at, values in present.items()}
        with _copied(tables.values()):
            for window in self._windows:
                if any(at in flat for at, _ in window.pieces):
                    pairs = zip(window.pieces, self._spread(window, window.mask ^ 1), strict=True)
                    found = [(flat[at][piece], free) for (at, piece), free in pairs if at in flat]
                    foreach("mul_", *map(list, zip(*found, strict=True)))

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
        foreach("copy_", window.scratch[1], window.weights)
        foreach("copy_", window.scratch[2], window.anchors)
        bits = self._space(window, 1).lerp_(self._space(window, 2), self._space(window)).view(torch.int32)
        bits.add_(int((turn * _GOLDEN + 0.5) % 1 * 2**self._lost_bits)).bitwise_and_(-(2**self._lost_bits))
        foreach("copy_", window.weights, window.scratch[1])
