"""Each row's squared gradient of a layer's parameters, from the layer's input and the gradient of its output.

A layer that runs several times in a pass, as in ALBERT, has several such pairs. They count as more positions of the
same row, so they are summed before squaring.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Uses = list[tuple[Tensor, Tensor]]
Sums = Mapping[Any, Tensor]


def _positions(values: list[Tensor], width: int) -> Tensor:
    """As (rows, positions, width)."""
    return torch.cat([value.reshape(len(value), -1, width) for value in values], 1)


def _add_squares(sums: Sums, parameter: Tensor | None, gradients: Tensor) -> None:
    """For a parameter whose gradient in a row is the sum of `gradients` over its positions."""
    if parameter in sums:
        sums[parameter].add_(gradients.sum(1, dtype=torch.float32).square_().sum(0).view_as(sums[parameter]))


def _linear(layer: nn.Linear, uses: Uses, sums: Sums) -> None:
    gradients = _positions([gradient for _, gradient in uses], layer.out_features)
    _add_squares(sums, layer.bias, gradients)
    if layer.weight not in sums:
        return
    inputs = _positions([source for source, _ in uses], layer.in_features).float()
    total, buffer = sums[layer.weight], torch.empty_like(sums[layer.weight])
    # One reused buffer stays in the cache, where a tensor of all rows' gradients would not.
    for row_gradients, row_inputs in zip(gradients.float(), inputs, strict=True):
        torch.mm(row_gradients.T, row_inputs, out=buffer)
        total.addcmul_(buffer, buffer)


def _embedding(layer: nn.Embedding, uses: Uses, sums: Sums) -> None:
    ids = _positions([source for source, _ in uses], 1)[..., 0]
    gradients = _positions([gradient for _, gradient in uses], layer.embedding_dim).float()
    if layer.padding_idx is not None:
        gradients = gradients * (ids != layer.padding_idx)[..., None]
    # A token that occurs twice in a row has one gradient there.
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    pairs, where = (rows * layer.num_embeddings + ids).unique(return_inverse=True)
    summed = gradients.new_zeros(len(pairs), layer.embedding_dim)
    summed.index_add_(0, where.flatten(), gradients.flatten(0, 1))
    sums[layer.weight].index_add_(0, pairs % layer.num_embeddings, summed.square_())


def _layer_norm(layer: nn.LayerNorm, uses: Uses, sums: Sums) -> None:
    width = layer.weight.numel()
    gradients = _positions([gradient for _, gradient in uses], width).float()
    normalised = functional.layer_norm(
        _positions([source for source, _ in uses], width).float(), [width], eps=layer.eps
    )
    _add_squares(sums, layer.weight, gradients * normalised)
    _add_squares(sums, layer.bias, gradients)


RULES: dict[type[nn.Module], Callable[[Any, Uses, Sums], None]] = {
    nn.Linear: _linear,
    nn.Embedding: _embedding,
    nn.LayerNorm: _layer_norm,
}
