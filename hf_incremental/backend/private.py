"""The seam to what torch and Accelerate do not promise. Each function takes a plain path where its call is missing."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from hf_incremental.backend.overrides import replaced


def foreach(name: str, tensors: Sequence[Tensor], *operands: Sequence[Tensor] | Tensor, **options: float) -> Any:
    """Call a method of each tensor, in a few kernels for all of them."""
    if fused := getattr(torch, f"_foreach_{name}", None):
        return fused(tensors, *operands, **options)
    columns = [[one] * len(tensors) if isinstance(one, Tensor) else one for one in operands]
    return [getattr(tensor, name)(*others, **options) for tensor, *others in zip(tensors, *columns, strict=True)]


def version(tensor: Tensor) -> int | None:
    """How often a tensor has been changed in place."""
    return getattr(tensor, "_version", None)


def cpu_has(*features: str) -> bool:
    """Any of them."""
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    # Older torch has a function for each.
    return any(capabilities.get(one) or getattr(torch.cpu, f"_is_{one}_supported", bool)() for one in features)


def has_onednn() -> bool:
    operations = ("_linear_pointwise", "_reorder_linear_weight")
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in operations)


def onednn_packed(weight: Tensor) -> Tensor:
    """In oneDNN's own layout, to which each product would otherwise convert it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)


def onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The operation that torch's compiler emits. It has no gradient."""
    # oneDNN has fast kernels for a whole matrix and its transpose, but not for a block of one.
    weight = weight if weight.is_mkldnn or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(one, "_orig_mod") or getattr(one, "_compiled_call_impl", None) for one in model.modules())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any] | None]:
    """None stands for hooks that cannot be seen."""
    tables = (getattr(module, name, {0: None}) for name in ("_forward_hooks", "_forward_pre_hooks"))
    return [hook for table in tables for hook in table.values()]


def unhooked(module: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """The module without its forward hooks, and with a `stand_in` for each of its own parameters."""
    parameters = {name: one if one is None else stand_in(one) for name, one in module._parameters.items()}
    return replaced(module, _parameters=parameters, _forward_hooks={}, _forward_pre_hooks={})


def forget_sharding(model: nn.Module) -> None:
    """torch has no inverse of `fully_shard`, and would refuse to shard these modules for the next task."""
    with suppress(ImportError):
        from torch.distributed._composable_state import _module_state_mapping

        for module in model.modules():
            _module_state_mapping.pop(module, None)


def unprepare(accelerator: Accelerator, model: nn.Module) -> None:
    """Undo `accelerator.prepare`."""
    own_forward = vars(model).get("_original_forward")
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    if own_forward:
        # Accelerate also strips the wrapper that TRL had put there before it.
        model.forward = own_forward
    # After an evaluation or an earlier task, Accelerate would take the model for wrapped, and train it without DDP.
    vars(model).pop("_is_accelerate_prepared", None)
