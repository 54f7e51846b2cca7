"""The forms that each row's gradient of a weight takes, and the cheapest way to square each.

A weight that is used several times, because it is tied or its layer runs again, has a part for each use. A row's
parts are summed before they are squared. Nothing here waits for the device, or loops over rows on an accelerator.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_incremental.backend.products import linear

# The most values in a temporary tensor. On a CPU they should stay in the cache.
_CHUNK_VALUES = {"cpu": 2**20}
_ACCELERATOR_CHUNK_VALUES = 2**26
# With no more than these, a product in 16 bits saves less than converting its result costs.
_FEW_POSITIONS = 32
# The pairs of so few positions cost less than a pass over so many weights for each row.
_PAIRED_POSITIONS, _PAIRED_WEIGHTS = 6, 2**16


@dataclass
class Product:
    """A row's gradient is `left[row].T @ right[row]`. Both are (rows, positions, width)."""

    left: Tensor
    right: Tensor

    @property
    def size(self) -> int:
        return self.left.shape[2] * self.right.shape[2]

    def dense(self, rows: slice) -> Tensor:
        return self.left[rows].mT @ self.right[rows]


@dataclass
class Lookup:
    """A row's gradient is zero but for the `values` (rows, positions, width), added at `ids` (rows, positions)."""

    ids: Tensor
    values: Tensor
    entries: int

    @property
    def size(self) -> int:
        return self.entries * self.values.shape[2]

    def dense(self, rows: slice) -> Tensor:
        return _gathered(self.ids[rows], self.values[rows], self.entries)


@dataclass
class Dense:
    """`dense` gives some rows' whole gradients, and needs room for `size` values a row."""

    dense: Callable[[slice], Tensor]
    size: int


Part = Product | Lookup | Dense


def pulled_back(part: Part, weight: Tensor, parameter: Tensor) -> Dense:
    """The chain rule, for a `weight` that the model computed from `parameter`."""

    def of_row(gradient: Tensor) -> Tensor:
        return torch.autograd.grad(weight, parameter, gradient, retain_graph=True, materialize_grads=True)[0]

    def dense(rows: slice) -> Tensor:
        with warnings.catch_warnings():
            # torch loops over the rows of a weight norm, and asks the user to report that.
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(of_row)(part.dense(rows).reshape(-1, *weight.shape).to(weight.dtype))

    return Dense(dense, max(part.size, parameter.numel()))


def add_squares(total: Tensor, parts: Sequence[Part], rows: int) -> None:
    """Add each row's squared gradient to `total`."""
    products = [part for part in parts if isinstance(part, Product)]
    lookups = [part for part in parts if isinstance(part, Lookup)]
    if len(products) + len(lookups) < len(parts):
        _add_dense(total, parts, rows)
        return
    product = None
    if products:
        product = Product(_joined([part.left for part in products]), _joined([part.right for part in products]))
        _add_product(total.view(len(total), -1), product)
    if lookups:
        ids, values = _joined([part.ids for part in lookups]), _joined([part.values for part in lookups])
        _add_lookup(total, ids, values, product)


def _add_dense(total: Tensor, parts: Sequence[Part], rows: int) -> None:
    step = _fitting(total, max(part.size for part in parts))
    for start in range(0, rows, step):
        first, *others = (part.dense(slice(start, start + step)).reshape(-1, *total.shape) for part in parts)
        _add_rows(total, sum(others, first.float()))


def _add_product(total: Tensor, product: Product) -> None:
    left, right = product.left, product.right
    rows, positions, width = right.shape
    # In an encoder's last layer only the first token has a gradient. Looking would make an accelerator wait.
    if positions == 1 or (total.is_cpu and not left[:, 1].any() and not left[:, 2:].any()):
        total.addmm_(left[:, 0].float().square().T, right[:, 0].float().square())
    elif total.is_cpu and positions <= _PAIRED_POSITIONS and total.numel() >= _PAIRED_WEIGHTS:
        _add_pairs(total, left, right)
    elif total.is_cpu and rows * total.numel() > _CHUNK_VALUES["cpu"]:
        # One row's gradient stays in the cache, where a tensor of all rows' would not.
        left, right = (left, right) if positions > _FEW_POSITIONS else (left.float(), right.float())
        height, right = _fitting(total, width), right.contiguous()
        for band, columns in zip(total.split(height), left.mT.split(height, 1), strict=True):
            for row_left, row_right in zip(columns.contiguous(), right.mT, strict=True):
                gradient = linear(row_left, row_right).float()
                band.addcmul_(gradient, gradient)
    else:
        height = _fitting(total, rows * width)
        for band, columns in zip(total.split(height), left.mT.split(height, 1), strict=True):
            _add_rows(band, columns @ right)


def _add_pairs(total: Tensor, left: Tensor, right: Tensor) -> None:
    """(Σ lr)² is a sum over pairs of positions, and so one product for all rows."""
    first, second = torch.triu_indices(left.shape[1], left.shape[1])
    pairs = (right[:, first].float() * right[:, second] * (1 + (first != second)[:, None])).flatten(0, 1)
    height = _fitting(total, max(pairs.shape))
    for band, columns in zip(total.split(height), left.split(height, 2), strict=True):
        own = (columns[:, first].float() * columns[:, second]).flatten(0, 1)
        # Where terms cancel, rounding may leave less than zero.
        band.add_(linear(own.T, pairs.T).clamp_(min=0))


def _add_lookup(total: Tensor, ids: Tensor, values: Tensor, tied: Product | None) -> None:
    """Touches only the entries that were looked up."""
    entries = ids.sort().values
    # A token that occurs twice in a row has one gradient there, which goes to the first of its places in `entries`.
    found = _gathered(torch.searchsorted(entries, ids), values, ids.shape[1])
    factor = found
    if tied:
        # The product's own square is in `total`, and (p + e)² - p² = e (e + 2p).
        columns = tied.left.gather(2, entries[:, None].expand(-1, tied.left.shape[1], -1))
        factor = found.add(columns.mT @ tied.right, alpha=2)
    total.index_add_(0, entries.flatten(), found.mul_(factor).flatten(0, 1))
    if tied:
        # Where the two cancel, rounding may leave less than zero.
        total[entries] = total[entries].clamp_(min=0)


def _add_rows(total: Tensor, gradients: Tensor) -> None:
    if len(gradients) == 1:
        total.addcmul_(gradients[0], gradients[0])
    elif total.is_cpu:
        total.add_(gradients.float().square().sum(0))
    else:
        # This reads the gradients once, and writes nothing of their size.
        norms = torch.linalg.vector_norm(gradients, dim=0, dtype=torch.promote_types(gradients.dtype, total.dtype))
        total.addcmul_(norms, norms)


def _gathered(places: Tensor, values: Tensor, count: int) -> Tensor:
    """Each row's `values`, summed by their place among `count`."""
    rows, _, width = values.shape
    starts = torch.arange(rows, device=places.device)[:, None] * count
    summed = values.new_zeros(rows * count, width, dtype=torch.float32)
    return summed.index_add_(0, (places + starts).flatten(), values.flatten(0, 1).float()).view(rows, count, width)


def _joined(uses: list[Tensor]) -> Tensor:
    """Further uses count as more positions of the same row."""
    return uses[0] if len(uses) == 1 else torch.cat(uses, 1)


def _fitting(total: Tensor, size: int) -> int:
    return max(1, _CHUNK_VALUES.get(total.device.type, _ACCELERATOR_CHUNK_VALUES) // max(1, size))
