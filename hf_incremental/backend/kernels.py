"""Faster forms of the operations that a model spends its time in on a CPU."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_incremental.backend.private import onednn_linear, onednn_packed
from hf_incremental.backend.products import linear, suits
from hf_incremental.backend.recomputing import may_differ

# These pass a convolution's output on without assuming its layout.
CHANNELS_LAST = ("resnet", "regnet", "convnext", "convnextv2", "efficientnet", "mobilenet_v1", "mobilenet_v2")
# Their attention scores bear rounding to bfloat16. Those of others, such as Pythia, run into the thousands.
SMALL_SCORES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "gpt2")
# Beyond this length, plain attention's square matrices cost more than they save.
_PLAIN_ATTENTION_TOKENS = 512
# Values of 16 bits in a vector register.
_VECTOR = 32


class Kernels(TorchFunctionMode):
    """Each method takes the arguments of the function that it stands for, and returns None to leave the call to it.

    Unless it is for `training`, the weights must not change while this object is in use.
    """

    def __init__(self, kinds: Set[str | None], training: bool, packs: bool) -> None:
        """`kinds` are the model types of the model and its parts."""
        super().__init__()
        self._training, self._packs = training, packs and not training
        self._packed: dict[Any, tuple[Tensor, Tensor | None] | None] = {}
        attention = _float32_attention if kinds.isdisjoint(SMALL_SCORES) else _plain_attention
        self._forms: dict[Any, Any] = {
            functional.linear: self._linear,
            torch.addmm: self._addmm,
            functional.scaled_dot_product_attention: attention,
            **({} if kinds.isdisjoint(CHANNELS_LAST) else {functional.conv2d: _convolution}),
        }

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        form, kwargs = self._forms.get(function), kwargs or {}
        result = form(*args, **kwargs) if form and args and args[0].is_cpu and may_differ(self._training) else None
        return function(*args, **kwargs) if result is None else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        return self._product(input, weight, bias, transposed=False)

    def _addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
        """GPT-2's `Conv1D`."""
        return None if options or input.shape != mat2.shape[1:] else self._product(mat1, mat2, input, transposed=True)

    def _product(self, values: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        dtype, matrix = _precision(values), weight.T if transposed else weight
        if not suits(values, matrix, dtype) or _precision(weight) != dtype:
            return None
        is_stored = all(one is None or isinstance(one, nn.Parameter) for one in (weight, bias))
        if not (self._packs and is_stored) or torch.is_grad_enabled():
            return linear(values, matrix, bias) if dtype == torch.float32 else None
        key = weight, bias, transposed, dtype
        if not (operands := self._packed.get(key)):
            operands = matrix.to(dtype), None if bias is None else bias.to(dtype)
            # Packing pays only from a weight's second use on.
            self._packed[key] = (onednn_packed(operands[0]), operands[1]) if key in self._packed else None
        return onednn_linear(values.to(dtype), *(self._packed[key] or operands))


def _precision(values: Tensor) -> torch.dtype:
    casts = torch.is_autocast_enabled("cpu") and values.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if casts else values.dtype


def _float32_attention(*args: Any, **kwargs: Any) -> Tensor | None:
    """In bfloat16, the backward pass of torch's fused attention takes up to ten times as long, and so does a step of
    decoding."""

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    if _precision(args[0]) != torch.bfloat16 or not (torch.is_grad_enabled() or args[0].shape[-2] == 1):
        return None
    with torch.autocast("cpu", enabled=False):
        options = {name: widened(value) for name, value in kwargs.items()}
        return functional.scaled_dot_product_attention(*map(widened, args), **options).bfloat16()


def _plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """In bfloat16, torch's fused attention takes twice as long as this, even without a backward pass."""
    dtype, lengths = _precision(query), (query.shape[-2], key.shape[-2])
    if dtype != torch.bfloat16 or enable_gqa or max(lengths) > _PLAIN_ATTENTION_TOKENS:
        return None
    scores = (query.to(dtype) @ key.to(dtype).mT).mul_(query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(lengths, dtype=torch.bool).tril()
    if attn_mask is not None:
        # Finite, so that a position which sees nothing gets no NaN.
        lowest = torch.finfo(dtype).min / 2
        bias = torch.where(attn_mask, 0, lowest) if attn_mask.dtype == torch.bool else attn_mask.clamp(min=lowest)
        scores += bias.to(dtype)
    return functional.dropout(_softmax(scores), dropout_p) @ value.to(dtype)


def _softmax(scores: Tensor) -> Tensor:
    """torch goes value by value through a row that is shorter than its vectors."""
    length = scores.shape[-1]
    if length < _VECTOR // 2:
        return scores.mT.contiguous().softmax(-2).mT
    return scores.softmax(-1, torch.float32).to(scores.dtype) if length < _VECTOR else scores.softmax(-1)


def _convolution(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """With the channels last, oneDNN converts the kernel at each call, and otherwise the images."""
    if input.ndim != 4:
        return None
    layout = torch.channels_last if input.numel() > weight.numel() else torch.contiguous_format
    return functional.conv2d(input.contiguous(memory_format=layout), weight, *args, **kwargs)
