"""Parameters that FSDP2 has split over the processes. Whatever belongs to a parameter is split in the same way."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle

from hf_incremental.backend.distributed import gathered
from hf_incremental.backend.private import forget_sharding, unhooked
from hf_incremental.errors import IncrementalError
from hf_incremental.types import Model

_Layout = tuple[dict[nn.Module, type], list[tuple[dict[Any, Any], dict[Any, Any]]]]
"""Each module's class, and the contents of its dictionaries: attributes, children, parameters and hooks."""


def is_sharded(model: nn.Module) -> bool:
    has_units = any(isinstance(module, FSDPModule) for module in model.modules())
    return has_units or any(isinstance(parameter, DTensor) for parameter in model.parameters())


def outermost_unit(model: nn.Module) -> FSDPModule:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            return module
    raise IncrementalError("The model's weights are split, but not by FSDP2. Shard it with `fully_shard`.")


def local(values: Tensor) -> Tensor:
    """This process's part, in the same memory."""
    return (values.to_local() if isinstance(values, DTensor) else values).detach()


def whole(values: Tensor) -> Tensor:
    """Every process must ask for it."""
    if not isinstance(values, DTensor):
        return values
    # A process that has failed would never join.
    gathered(None)
    return cast(DTensor, values.detach()).full_tensor()


@contextmanager
def whole_layer(layer: nn.Module) -> Iterator[None]:
    """One layer with whole parameters and without hooks, so that it can be run apart from its model."""
    with ExitStack() as undo:
        for module in layer.modules():
            undo.enter_context(unhooked(module, whole))
        yield


def part_for(parameter: Tensor, values: Tensor) -> Tensor:
    """Those of a parameter's `values` that go with this process's part of it, on the same device."""
    if isinstance(parameter, DTensor) and not isinstance(values, DTensor) and values.shape == parameter.shape:
        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
    return local(values).to(local(parameter).device)


def reshard(model: nn.Module) -> None:
    """A forward pass without a backward pass leaves some parameters whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def recover(model: nn.Module) -> None:
    """After an error, which may have come in the middle of a pass."""
    if is_sharded(model):
        # Older torch has no means to forget a pass.
        getattr(outermost_unit(model), "reset_iter_state", lambda: reshard(model))()


def loading_whole_tensors(model: nn.Module) -> RemovableHandle:
    """Lets `load_state_dict` take this process's part of each tensor, as it must for the best checkpoint."""

    def split(module: nn.Module, values: dict[str, Tensor], prefix: str, *_: object) -> None:
        reshard(module)
        for name, parameter in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if isinstance(parameter, DTensor) and name in values and not isinstance(values[name], DTensor):
                part, values[name] = part_for(parameter, values[name]), parameter
                local(parameter).copy_(part)

    return model.register_load_state_dict_pre_hook(split)


class WholeModel:
    """Create it before a model is sharded. It keeps the whole parameters, and can give the model those back: its head
    can grow, and its rows' gradients can be told apart, only when it is whole."""

    def __init__(self, model: Model) -> None:
        self._model, self._device = model, model.device
        self._parameters = dict(model.named_parameters())
        self._whole = _layout(model)

    def park(self) -> None:
        """Free the device of the whole parameters, once the shards exist."""
        self._move("cpu")

    def _move(self, device: torch.device | str) -> None:
        in_use = set(self._model.parameters())
        for parameter in self._parameters.values():
            if parameter not in in_use:
                parameter.data = parameter.data.to(device)

    @torch.no_grad()
    def gather(self) -> None:
        """Bring the whole parameters up to date. Every process must call this."""
        reshard(self._model)
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and isinstance(shard := self._model.get_parameter(name), DTensor):
                parameter.copy_(cast(DTensor, shard.to(self._device)).full_tensor())

    @contextmanager
    def meanwhile(self, on_device: bool = False) -> Iterator[None]:
        """The model whole and up to date, to be saved or evaluated."""
        self.gather()
        self._move(self._device if on_device else "cpu")
        sharded = _layout(self._model)
        _apply(self._whole)
        try:
            yield
        finally:
            _apply(sharded)
            self.park()

    def restore(self) -> None:
        """Undo the sharding, without communication. The weights are those that were last gathered."""
        forget_sharding(self._model)
        _apply(self._whole)
        self._model.to(self._device)


def _layout(model: nn.Module) -> _Layout:
    modules = list(model.modules())
    held = [value for module in modules for value in (vars(module), *vars(module).values()) if isinstance(value, dict)]
    return {module: type(module) for module in modules}, [(value, dict(value)) for value in held]


def _apply(layout: _Layout) -> None:
    for module, kind in layout[0].items():
        module.__class__ = kind
    # Refilled and not replaced, since the handles of hooks point to them.
    for dictionary, contents in layout[1]:
        dictionary.clear()
        dictionary.update(contents)
