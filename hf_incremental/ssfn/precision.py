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
    return replace(inference, autocast=partial(torch.autocast, inference.model.device.type, torch.bfloat16, enabled))


def bfloat16_pays(inference: Inference, examples: Examples) -> bool:
    """Whether the task is large, the device has bfloat16, and some of the rows get the same features in it."""
    model = inference.model
    tokens = int(examples.lengths.sum()) or len(examples) * _TOKENS_OF_AN_IMAGE
    is_large = len(examples) > _COMPARED_ROWS and tokens * model.encoder.num_parameters() >= _LEAST_WORK
    if not from_main(is_large and model.encoder.dtype == torch.float32 and bfloat16_is_native(model.device)):
        return False
    inputs = examples.only(sampled(len(examples), _COMPARED_ROWS)).inputs
    exact, rounded = (
        torch.stack(in_bfloat16(inference, enabled).map(inputs, lambda batch: model.features(**batch).cpu()))
        for enabled in (False, True)
    )
    return bool((rounded - exact).square().mean() <= _TOLERANCE * exact.var(0).mean())
