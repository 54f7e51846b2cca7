"""The large matrix products of the exact update."""

import torch
from torch import Tensor

from hf_incremental.quick.products import linear

_BLOCK = 384


def cholesky_in_place(matrix: Tensor) -> bool:
    """Replace a matrix's lower triangle by its Cholesky factor, and return whether it has one.

    It goes by blocks of columns, so that most of the work is in :func:`linear`.
    """
    for start in range(0, len(matrix), _BLOCK):
        stop = start + _BLOCK
        panel = matrix[start:, start:stop]
        panel -= linear(matrix[start:, :start], matrix[start:stop, :start])
        corner, failed = torch.linalg.cholesky_ex(panel[:_BLOCK])
        if failed:
            return False
        panel[:_BLOCK] = corner
        panel[_BLOCK:] = torch.linalg.solve_triangular(corner.T, panel[_BLOCK:], upper=True, left=False)
    return True
