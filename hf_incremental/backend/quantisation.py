"""Linear layers that bitsandbytes has quantised. Nothing here imports it."""

from torch import nn


def quantisation_of(layer: nn.Module) -> str | None:
    """The settings that decide how a layer's weights were rounded, or None if they were not."""
    weight = getattr(layer, "weight", None)
    if settings := getattr(weight, "quant_state", None):
        return f"{settings.quant_type}/{settings.blocksize}/{settings.nested}/{settings.dtype}"
    return "int8" if type(weight).__name__ == "Int8Params" else None


def keep_differentiable(model: nn.Module) -> None:
    """On some CPUs, a pass in evaluation mode repacks 4-bit weights for a kernel that has no gradient, and training
    then goes on without a word. This undoes that, and prevents it from now on."""
    for layer in model.modules():
        if not vars(layer).get("support_avx512bf16_for_cpu"):
            continue
        vars(layer)["support_avx512bf16_for_cpu"] = False
        # This unpacks the weights, but leaves their scales transposed and in bfloat16.
        layer.state_dict()
        if (settings := getattr(layer.weight, "quant_state", None)) and settings.absmax.ndim == 2:
            settings.absmax = settings.absmax.T.flatten().float()
