"""Each row's gradient of an operation's weights, from the operation's input and the gradient of its output.

The rules are for torch's functions, and take their arguments, so they hold in any module that calls them. The first
dimension of an input is the rows, or the rows folded together with what follows them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional, grad

from hf_incremental.strategies.fisher.per_sample import Dense, Lookup, Part, Product

PartOf = Callable[[Tensor, int], Part]
"""From the gradient of the output and the number of rows."""
Sizes = int | Sequence[int]


class Layer(NamedTuple):
    input: Tensor
    weights: list[tuple[Tensor | None, PartOf]]


def broadcast(shape: Sequence[int]) -> PartOf:
    """For a weight of this shape, whose values were repeated to give the output."""

    def part(gradient: Tensor, rows: int) -> Part:
        by_row = gradient.unflatten(0, (rows, -1))
        summed = by_row.float().sum_to_size(rows, *[1] * (gradient.ndim - len(shape)), *shape)
        return Dense(summed.__getitem__, summed[0].numel())

    return part


def _positions(values: Tensor, rows: int) -> Tensor:
    return values.reshape(rows, -1, values.shape[-1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer | None:
    def part(gradient: Tensor, rows: int) -> Part:
        return Product(_positions(gradient, rows), _positions(input, rows).to(gradient.dtype))

    return Layer(input, [(weight, part), (bias, broadcast(weight.shape[:1]))]) if weight.ndim == 2 else None


def _matmul(input: Tensor, other: Tensor) -> Layer | None:
    def part(gradient: Tensor, rows: int) -> Part:
        return Product(_positions(input, rows).to(gradient.dtype), _positions(gradient, rows))

    return Layer(input, [(other, part)]) if other.ndim == 2 else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: float) -> Layer | None:
    """GPT-2's `Conv1D`."""
    product = _matmul(mat1, mat2)
    if product is None or scales or input.ndim != 1:
        return None
    return Layer(mat1, [*product.weights, (input, broadcast(input.shape))])


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, scale_grad_by_freq: bool = False, **_: Any
) -> Layer | None:
    def part(gradient: Tensor, rows: int) -> Part:
        ids, values = input.reshape(rows, -1).long().contiguous(), _positions(gradient, rows)
        if padding_idx is not None:
            values = values * (ids != padding_idx % len(weight))[..., None]
        return Lookup(ids, values, len(weight))

    return None if scale_grad_by_freq else Layer(input, [(weight, part)])


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Layer | None:
    """Modules pad in any other mode than with zeros before they call this."""
    axes = weight.ndim - 2

    def for_each_axis(sizes: Sizes) -> list[int]:
        return [sizes] * axes if isinstance(sizes, int) else list(sizes) * (axes // len(sizes))

    def part(gradient: Tensor, rows: int) -> Part:
        steps, gaps = for_each_axis(stride), for_each_axis(dilation)
        reaches = [gap * (size - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]
        if padding == "same":
            margins = [(reach // 2, reach - reach // 2) for reach in reaches]
        else:
            margins = [(size, size) for size in for_each_axis(0 if isinstance(padding, str) else padding)]
        padded = input.to(gradient.dtype)
        if any(after for _, after in margins):
            padded = functional.pad(padded, [size for pair in reversed(margins) for size in pair])
        # Copying out the windows pays only where they are smaller than the kernel.
        if groups > 1 or gradient.numel() // rows > len(weight) ** 2:
            return _rows_as_groups(padded, gradient, rows, weight.shape, stride=steps, dilation=gaps, groups=groups)
        for axis, (reach, step, gap) in enumerate(zip(reaches, steps, gaps, strict=True), 2):
            padded = padded.unfold(axis, reach + 1, step)[..., ::gap]
        windows = padded.movedim(1, 1 + axes).reshape(rows, -1, weight[0].numel())
        return Product(_positions(gradient.movedim(1, -1), rows), windows)

    if input.ndim != weight.ndim:
        return None
    return Layer(input, [(weight, part), (bias, broadcast(_channels(len(weight), input)))])


def _rows_as_groups(
    input: Tensor, gradient: Tensor, rows: int, shape: torch.Size, groups: int, **sizes: Sizes
) -> Dense:
    """A convolution with a group of channels for each row has a kernel, and so a gradient, for each row."""
    of_kernel = (grad.conv1d_weight, grad.conv2d_weight, grad.conv3d_weight)[len(shape) - 3]

    def dense(chosen: slice) -> Tensor:
        inputs, outputs = (part.unflatten(0, (rows, -1))[chosen].transpose(0, 1) for part in (input, gradient))
        count = inputs.shape[1]
        kernels = (count * shape[0], *shape[1:])
        return of_kernel(inputs.flatten(1, 2), kernels, outputs.flatten(1, 2), groups=count * groups, **sizes)

    return Dense(dense, max(shape.numel(), input.numel() // rows))


def _channels(count: int, input: Tensor) -> list[int]:
    return [count, *[1] * (input.ndim - 2)]


def _norm(
    input: Tensor,
    normalise: Callable[[Tensor], Tensor],
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
) -> Layer | None:
    def part(gradient: Tensor, rows: int) -> Part:
        return broadcast(shape)(normalise(input.float()).mul_(gradient), rows)

    return Layer(input, [(weight, part), (bias, broadcast(shape))]) if input.ndim > len(shape) else None


def _layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Layer | None:
    return _norm(input, partial(functional.layer_norm, normalized_shape=shape, eps=eps), shape, weight, bias)


def _rms_norm(input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Layer | None:
    return _norm(input, partial(functional.rms_norm, normalized_shape=shape, eps=eps), shape, weight, None)


def _group_norm(input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Layer | None:
    normalise = partial(functional.group_norm, num_groups=groups, eps=eps)
    return _norm(input, normalise, _channels(input.shape[1], input), weight, bias)


def _batch_norm(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> Layer | None:
    def normalise(values: Tensor) -> Tensor:
        return functional.batch_norm(values, mean.float(), variance.float(), eps=eps)

    return _norm(input, normalise, _channels(input.shape[1], input), weight, bias)


LAYERS: dict[Callable[..., Any], Callable[..., Layer | None]] = {
    functional.linear: _linear,
    **dict.fromkeys([torch.matmul, Tensor.matmul], _matmul),
    torch.addmm: _addmm,
    functional.embedding: _embedding,
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution),
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
}
IN_PLACE = {Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_}
BROADCASTING = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("add", "sub", "mul", "div", "where")),
    *IN_PLACE,
    functional.scaled_dot_product_attention,
}
"""These give the same result when a weight is first repeated for each row."""
REPEATING = {Tensor.expand, Tensor.expand_as, Tensor.repeat}
