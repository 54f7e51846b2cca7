"""The precision in which an adapter's base model is loaded. It gets no updates that could round away."""

import copy
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from hf_incremental.errors import IncrementalError
from hf_incremental.types import Model

# A smaller model is quicker in float32 on most CPUs, and fits anyway.
LARGE_MODEL = 10**9


@dataclass(frozen=True)
class FrozenBase:
    four_bits_on: str | None = None
    """The device to quantise it on, if any."""

    def options(self, auto_class: Any, config: PreTrainedConfig) -> dict[str, Any]:
        """For `from_pretrained`."""
        with torch.device("meta"):
            outline = auto_class.from_config(copy.deepcopy(config))
        is_kept = outline.num_parameters() > LARGE_MODEL and config.dtype in (torch.bfloat16, torch.float16)
        options = {"dtype": config.dtype if is_kept else torch.float32}
        if self.four_bits_on is None:
            return options
        if importlib.util.find_spec("bitsandbytes") is None:
            raise IncrementalError("--load-in-4bit needs bitsandbytes. Run `pip install 'hf-incremental[qlora]'`.")
        settings = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
            llm_int8_skip_modules=_head_layers(outline),
        )
        return options | {"quantization_config": settings, "device_map": {"": self.four_bits_on}}


def _head_layers(model: PreTrainedModel) -> list[str]:
    """An adapter may train them in full. Transformers itself would spare only the last."""
    body = set(model.base_model.modules())
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and (layer not in body or layer is model.get_output_embeddings() or "pooler" in name)
    ]


def widen_heads(model: Model) -> None:
    """PEFT keeps LoRA's own weights in float32, but not a head that it trains in full. Embeddings stay as they are,
    since the frozen layers read them."""
    for name, module in model.named_modules():
        is_trained = name.rpartition(".")[0].endswith(".modules_to_save") and not isinstance(module, nn.Embedding)
        if is_trained and any(parameter.dtype.itemsize == 2 for parameter in module.parameters()):
            module.float().register_forward_pre_hook(_widened)


def _widened(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(one.float() if one.is_floating_point() else one for one in inputs)
