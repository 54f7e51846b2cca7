"""The large matrix products of the exact update."""

import torch
from torch import Tensor

# Below this many rows, converting the layout costs more than it saves.
_LARGE = 256
_BLOCK = 384


def inner(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``. On AMD processors oneDNN takes half the time of MKL, the default, but it rounds more:
    too much for the stored sums, which must not show the order of the rows."""
    plain = left.is_cpu and left.dtype == torch.float32 and not (left.requires_grad or right.requires_grad)
    if not (plain and min(*left.shape, len(right)) >= _LARGE and torch.backends.mkldnn.is_available()):
        return left @ right.T
    return torch.nn.functional.linear(left.to_mkldnn(), right.to_mkldnn()).to_dense()


def cholesky_in_place(matrix: Tensor) -> bool:
    """Replace a matrix's lower triangle by its Cholesky factor, and return whether it has one.

    It goes by blocks of columns, so that most of the work is in :func:`inner`.
    """
    for start in range(0, len(matrix), _BLOCK):
        stop = start + _BLOCK
        panel = matrix[start:, start:stop]
        panel -= inner(matrix[start:, :start], matrix[start:stop, :start])
        corner, failed = torch.linalg.cholesky_ex(panel[:_BLOCK])
        if failed:
            return False
        panel[:_BLOCK] = corner
        panel[_BLOCK:] = torch.linalg.solve_triangular(corner.T, panel[_BLOCK:], upper=True, left=False)
    return True
