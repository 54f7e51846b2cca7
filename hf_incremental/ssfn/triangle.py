"""The lower triangle of a large matrix: its sums, its Cholesky factor, and solving with that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_incremental.backend.products import linear

_WIDTH = 384


@dataclass(frozen=True)
class Triangle:
    """Kept as panels of columns, each from its diagonal down. That halves the memory and the work, and a run of a
    panel's rows is contiguous, as quick products need it. What lies above the diagonal means nothing."""

    panels: list[Tensor]

    @classmethod
    def empty(cls, size: int, like: Tensor) -> Triangle:
        shapes = [(size - start, stop - start) for start, stop in _spans(size)]
        lengths = [rows * columns for rows, columns in shapes]
        parts = _allocated(sum(lengths), like).split(lengths)
        return cls([part.view(shape) for part, shape in zip(parts, shapes, strict=True)])

    @classmethod
    def zeros(cls, size: int, like: Tensor) -> Triangle:
        return cls([panel.zero_() for panel in cls.empty(size, like).panels])

    @classmethod
    def of(cls, matrix: Tensor) -> Triangle:
        return cls([matrix[start:, start:stop].contiguous() for start, stop in _spans(len(matrix))])

    @classmethod
    def unpacked(cls, packed: Tensor, size: int) -> Triangle:
        """The inverse of `packed`."""
        firsts, found = torch.arange(size, device=packed.device).cumsum(0), cls.empty(size, packed)
        for start, stop, panel in found._placed():
            torch.index_select(packed.unfold(0, stop - start, 1), 0, firsts[start:] + start, out=panel)
        return found

    def packed(self) -> Tensor:
        """Row after row, each up to the diagonal."""
        packed = _allocated(len(self) * (len(self) + 1) // 2, self.like)
        firsts = torch.arange(len(self), device=packed.device).cumsum(0)
        for start, stop, panel in self._placed():
            width = stop - start
            packed.unfold(0, width, 1).index_copy_(0, firsts[stop:] + start, panel[width:])
            rows, columns = torch.tril_indices(width, width, device=packed.device)
            packed[firsts[start + rows] + start + columns] = panel[rows, columns]
        return packed

    def __len__(self) -> int:
        return len(self.panels[0])

    @property
    def like(self) -> Tensor:
        """No values, in this precision and on this device."""
        return self.panels[0].new_zeros(0)

    def diagonal(self) -> Tensor:
        return torch.cat([panel.diagonal() for panel in self.panels])

    def leading(self, size: int) -> Triangle:
        """The first rows and columns, in the same memory."""
        pairs = zip(_spans(size), self.panels, strict=False)
        return Triangle([panel[: size - start, : stop - start] for (start, stop), panel in pairs])

    def plus(self, other: Triangle, sign: float) -> Triangle:
        pairs = zip(self.panels, other.panels, strict=True)
        return Triangle([ours.add(theirs.to(ours), alpha=sign) for ours, theirs in pairs])

    def add_products(self, rows: Tensor, weight: float = 1.0, reduced_precision: bool = False) -> None:
        """Add `weight · rowsᵀ rows`. The faster product rounds enough to show the order of the rows, so it is only for
        rows in `reduced_precision`, which 16 bits have rounded far more."""
        columns = rows.T.contiguous() if reduced_precision else rows.T
        for start, stop, panel in self._placed():
            if reduced_precision:
                panel.add_(linear(columns[start:], columns[start:stop]), alpha=weight)
            else:
                panel.addmm_(columns[start:], rows[:, start:stop], alpha=weight)

    def cholesky(self, scale: Tensor, ridge: float) -> Triangle | None:
        """The factor of `D A D + ridge · I`, where D has `scale` on its diagonal, or None if there is none."""
        factor = Triangle.empty(len(self), self.like)
        for (start, stop, own), panel in zip(self._placed(), factor.panels, strict=True):
            torch.mul(own, scale[start:, None], out=panel).mul_(scale[start:stop]).diagonal().add_(ridge)
            width = stop - start
            for at, done in zip(range(0, start, _WIDTH), factor.panels, strict=False):
                panel -= linear(done[start - at :], done[start - at : stop - at])
            corner, failed = torch.linalg.cholesky_ex(panel[:width])
            if failed:
                return None
            panel[:width] = corner
            panel[width:] = torch.linalg.solve_triangular(corner.T, panel[width:], upper=True, left=False)
        return factor

    def solve(self, values: Tensor) -> Tensor:
        """`L⁻¹ values`."""
        found = values.to(self.like.dtype, copy=True, memory_format=torch.contiguous_format)
        for start, stop, panel in self._placed():
            found[start:stop] = torch.linalg.solve_triangular(panel[: stop - start], found[start:stop], upper=False)
            found[stop:] -= linear(panel[stop - start :], found[start:stop].T)
        return found

    def solve_transposed(self, values: Tensor) -> Tensor:
        """`L⁻ᵀ values`."""
        found = values.clone()
        for start, stop, panel in reversed(list(self._placed())):
            rest = found[start:stop] - linear(found[stop:].T, panel[stop - start :].T).T
            found[start:stop] = torch.linalg.solve_triangular(panel[: stop - start].T, rest, upper=True)
        return found

    def _placed(self) -> Iterator[tuple[int, int, Tensor]]:
        return ((*span, panel) for span, panel in zip(_spans(len(self)), self.panels, strict=True))


def _allocated(length: int, like: Tensor) -> Tensor:
    """NumPy asks Linux for huge pages, whose first use takes a seventh of the time."""
    return (
        torch.from_numpy(np.empty(length, like.new_empty(0).numpy().dtype)) if like.is_cpu else like.new_empty(length)
    )


def _spans(size: int) -> list[tuple[int, int]]:
    return [(start, min(start + _WIDTH, size)) for start in range(0, size, _WIDTH)]
