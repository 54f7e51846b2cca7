"""The tensors of an adapter's base model that loading that model again would not give back.

PEFT saves only its own layers. Its loaders take any other tensor that the adapter's file holds, so these go there too.
"""

from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hf_incremental.architecture import is_a, unwrapped
from hf_incremental.backend.quantisation import quantisation_of
from hf_incremental.head import output_parameters
from hf_incremental.types import Model

PREFIX = "base_model.model."
"""Of each name in an adapter's file."""


def fresh_weights(model: Model) -> list[str]:
    """Those that the base's checkpoint lacked, such as a masked LM's pooler. Each load draws them anew."""
    inner = unwrapped(model)
    own = [one for layer in _base_layers(inner) for one in layer.parameters(recurse=False) if not one.is_meta]
    # `from_pretrained` marks each weight that it has read, and a copy of the model loses all the marks.
    fresh = [one for one in own if not getattr(one, "_is_hf_initialized", False)]
    return _names(inner, fresh) if len(fresh) < len(own) else []


def changed_weights(model: Model) -> list[str]:
    """Those that may differ from the base's checkpoint: fresh, unfrozen, or set by a task without a gradient."""
    inner = unwrapped(model)
    layers = list(_base_layers(inner))
    own = [one for layer in layers for one in layer.parameters(recurse=False)]
    changed: list[Tensor] = [one for one in own if one.requires_grad]
    changed += [one for layer in layers if hasattr(layer, "running_mean") for one in layer.buffers(recurse=False)]
    if is_a(model, "Classification"):
        # Without marks, any layer on top of the body may be fresh.
        is_marked = any(getattr(one, "_is_hf_initialized", False) for one in own)
        changed += set(own).intersection(output_parameters(model) if is_marked else _top_parameters(inner))
    return sorted({*fresh_weights(model), *_names(inner, changed)})


def add_to_file(path: Path, tensors: dict[str, Tensor]) -> None:
    """`tensors` are named as in the base model."""
    saved = load_file(path) if tensors else {}
    if more := {PREFIX + name: values for name, values in tensors.items() if PREFIX + name not in saved}:
        copies = {name: values.detach().cpu().contiguous().clone() for name, values in (saved | more).items()}
        save_file(copies, path, metadata={"format": "pt"})


def _base_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Without PEFT's own, the originals that it has replaced with copies, and quantised ones."""
    if hasattr(module, "adapter_layer_names"):
        children = [child for name, child in module.named_children() if name == "base_layer"]
    else:
        children = list(module.children())
        if not quantisation_of(module):
            yield module
    for child in children:
        yield from _base_layers(child)


def _top_parameters(model: Model) -> list[nn.Parameter]:
    body = {one for name, one in model.base_model.named_parameters() if "pooler" not in name}
    return [one for one in model.parameters() if one not in body]


def _names(model: Model, tensors: list[Tensor] | list[nn.Parameter]) -> list[str]:
    """One for each, also of tied weights."""
    wanted = set(map(id, tensors))
    held = model.state_dict(keep_vars=True) if wanted else {}
    return sorted({id(values): name for name, values in reversed(held.items()) if id(values) in wanted}.values())
