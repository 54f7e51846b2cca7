"""Run a frozen encoder in bfloat16 where that saves time and leaves its features as they are."""

from dataclasses import replace
from functools import partial

import torch

from hf_incremental.backend.distributed import from_main
from hf_incremental.backend.products import bfloat16_is_native
from hf_incremental.data import Inference
from hf_incremental.data.examples import Examples
from hf_incremental.data.sampling import sampled

# Tokens times the encoder's weights. Less takes half a second on a CPU, which is not worth any rounding.
_LEAST_WORK, _TOKENS_OF_AN_IMAGE = 10**11, 200
_COMPARED_ROWS = 8
# The squared error of the features, as a share of their variance between rows. It is 3e-5 for MiniLM, 1e-3 for
# DINOv2 and 6e-2 for wav2vec2.
_TOLERANCE = 3e-3


def in_bfloat16(inference: Inference, enabled: bool = True) -> Inference:
    """Without padding, a CPU rounds a row alike in any batch. So the order of the rows does not show in the sums, and
    a row leaves them as it entered."""
    device = inference.model.device.type
    autocast = partial(torch.autocast, device, torch.bfloat16, enabled)
    return replace(inference, autocast=autocast, unpadded=enabled and device == "cpu")


def bfloat16_pays(inference: Inference, examples: Examples) -> bool:
    """Whether the task is large, a CPU with bfloat16 runs it, and some of the rows get the same features in it."""
    model = inference.model
    tokens = int(examples.lengths.sum()) or len(examples) * _TOKENS_OF_AN_IMAGE
    is_large = len(examples) > _COMPARED_ROWS and tokens * model.encoder.num_parameters() >= _LEAST_WORK
    is_suited = model.device.type == "cpu" and bfloat16_is_native() and model.encoder.dtype == torch.float32
    if not from_main(is_large and is_suited):
        return False
    inputs = examples.only(sampled(len(examples), _COMPARED_ROWS)).inputs
    exact, rounded = (
        torch.stack(in_bfloat16(inference, enabled).map(inputs, lambda batch: model.features(**batch).cpu()))
        for enabled in (False, True)
    )
    return bool((rounded - exact).square().mean() <= _TOLERANCE * exact.var(0).mean())
