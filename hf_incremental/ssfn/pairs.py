"""What the head reads of two texts that a sentence encoder has embedded separately."""

import torch
from torch import Tensor
from torch.nn import functional

# Three such parts fit the linear layer, which would otherwise mix the cosine into a random projection.
_WIDEST_PART = 682
# For the paper's update, which does not standardise its inputs. The exact one has `SSFNSettings.baseline_input`.
_COSINE_WEIGHT = 12


def pair_features(first: Tensor, second: Tensor) -> Tensor:
    """Of unit vectors: their product, each by itself for relations that have a direction, and last their cosine."""
    product = first * second
    parts = (product * first.shape[1] ** 0.5, first, second)
    return torch.cat([*map(_folded, parts), _COSINE_WEIGHT * product.sum(1, keepdim=True)], dim=1)


def _folded(rows: Tensor) -> Tensor:
    """Columns beyond the widest part are added onto the first ones."""
    if rows.shape[1] <= _WIDEST_PART:
        return rows
    return functional.pad(rows, (0, -rows.shape[1] % _WIDEST_PART)).unflatten(1, (-1, _WIDEST_PART)).sum(1)
