"""Matrix products through oneDNN. On AMD processors MKL, torch's default for float32, takes over twice as long."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.backend.private import cpu_has, has_onednn, onednn_linear

_HAS_BFLOAT16 = cpu_has("avx512_bf16", "amx_bf16")
_HAS_ONEDNN = has_onednn() and cpu_has("avx2")
# With smaller weights and results, choosing a kernel takes longer than running it.
_LARGE = 2**16


def bfloat16_is_native() -> bool:
    """On the device that models run on."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _HAS_BFLOAT16 and not torch.accelerator.is_available()


def suits(values: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether oneDNN is worth asking for `values @ weight.T` in this precision."""
    if torch.compiler.is_exporting():
        return False
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and _HAS_BFLOAT16)
    plain = all(type(one) in (Tensor, torch.nn.Parameter) and one.is_cpu for one in (values, weight))
    fits = weight.ndim == 2 and values.ndim > 1 and values.numel() > 0 and values.shape[-1] == weight.shape[1]
    large = fits and (weight.numel() >= _LARGE or min(len(weight), values.shape[-2]) ** 2 >= _LARGE)
    return _HAS_ONEDNN and native and plain and large and not torch.jit.is_tracing()


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for use without autocast. oneDNN rounds a long sum a little more than MKL does."""
    operands = [values, weight, *([] if bias is None else [bias])]
    if not (all(one.dtype == torch.float32 for one in operands) and suits(values, weight, torch.float32)):
        return functional.linear(values, weight, bias)
    if torch.is_grad_enabled() and any(one.requires_grad for one in operands):
        return _Linear.apply(values.flatten(0, -2), weight, bias).unflatten(0, values.shape[:-1])
    return onednn_linear(values, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs = context.needs_input_grad
        context.save_for_backward(values if needs[1] else None, weight if needs[0] else None)
        return linear(values, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), needs = context.saved_tensors, context.needs_input_grad
        return (
            linear(gradient, weight.T) if needs[0] else None,
            linear(gradient.T, values.T) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )
