"""Turning an encoder's hidden states into one vector a row, whatever padding the batch has."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file

from hf_incremental.errors import IncrementalError
from hf_incremental.ssfn.network import unit_length

POOLINGS = ("mean", "cls", "last", "max")

# Sentence Transformers' names, both as flags and as the values of ``pooling_mode``.
_SENTENCE_POOLINGS = {
    "cls_token": "cls",
    "cls": "cls",
    "lasttoken": "last",
    "max_tokens": "max",
    "max": "max",
}
# The span of one frame in the wav2vec2 family, whose convolutions fail on anything shorter.
_SHORTEST_WAVEFORM = 400
# The length of the pooled output, beside one for each earlier depth: it is what the encoder was trained for.
_OUTPUT_WEIGHT = 1.5


def trained_pooling(encoder: PreTrainedModel, revision: str | None = None) -> str:
    """The pooling that ``encoder`` was trained with: its Sentence Transformers one, or else its architecture's."""
    if (declared := _sentence_pooling(encoder.name_or_path, revision)) is not None:
        return declared
    if any(name.endswith(("cls_token", "class_embedding")) for name, _ in encoder.named_parameters()):
        return "cls"
    config = encoder.config
    generates = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    # BERT and its kin are listed as causal models too, but are so only when configured as decoders.
    causal = config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(config, "is_decoder", False)
    return "last" if generates and causal else "mean"


def encode(encoder: PreTrainedModel, inputs: Mapping[str, Tensor], pooling: str, depths: Sequence[float]) -> Tensor:
    """The means of the encoder's hidden states at ``depths``, then its output under ``pooling``, side by side."""
    if "input_values" in inputs and inputs["input_values"].ndim == 2:
        # wav2vec2's group norm sees padding even when it is masked, so each waveform goes alone.
        clips = _unpadded_waveforms(inputs["input_values"], inputs.get("attention_mask"))
        return torch.cat([_encode_batch(encoder, {"input_values": clip}, pooling, depths) for clip in clips])
    # ONNX has no stable sort, and an exported tokenizer pads on the right.
    if "input_ids" in inputs and "attention_mask" in inputs and not torch.compiler.is_exporting():
        inputs = _padded_on_the_right(inputs)
    return _encode_batch(encoder, inputs, pooling, depths)


def pool(states: Tensor, mask: Tensor | None, pooling: str) -> Tensor:
    """One vector a row from tokens that are padded on the right, or from a convolutional feature map."""
    states = states.float()
    if states.ndim == 4:
        states = states.flatten(2).transpose(1, 2)
    # A mask of another length belongs to the input before it was subsampled, and says nothing about these states.
    if mask is None or mask.shape != states.shape[:2]:
        mask = states.new_ones(states.shape[:2])
    lengths = mask.sum(1).long().clamp_min(1)
    if pooling == "cls":
        return states[:, 0]
    if pooling == "last":
        return states[torch.arange(states.shape[0], device=states.device), lengths - 1]
    padding = (mask == 0).unsqueeze(-1)
    if pooling == "max":
        return states.masked_fill(padding, -torch.inf).amax(1)
    return states.masked_fill(padding, 0).sum(1) / lengths.unsqueeze(-1)


def _encode_batch(
    encoder: PreTrainedModel, inputs: Mapping[str, Tensor], pooling: str, depths: Sequence[float]
) -> Tensor:
    inputs = {name: value.to(encoder.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    no_cache = {"use_cache": False} if getattr(encoder.config, "use_cache", False) else {}
    result = encoder(**inputs, **no_cache, output_hidden_states=True, return_dict=True)
    mask = inputs.get("attention_mask")
    layers = sorted({round(depth * (len(result.hidden_states) - 1)) for depth in depths})
    parts = [unit_length(pool(result.hidden_states[layer], mask, "mean")) for layer in layers]
    parts.append(_OUTPUT_WEIGHT * unit_length(pool(result.last_hidden_state, mask, pooling)))
    return torch.cat(parts, dim=1)


def _padded_on_the_right(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Padding on the left shifts the positions of BERT's and GPT-2's tokens, and so their features."""
    order = (inputs["attention_mask"] == 0).argsort(dim=1, stable=True)
    return {name: value.gather(1, order) if value.shape == order.shape else value for name, value in inputs.items()}


def _unpadded_waveforms(waveforms: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Batches of one waveform. Some feature extractors give no mask; zeros at either end are then the padding."""
    clips = []
    for waveform, real in zip(waveforms, waveforms if mask is None else mask, strict=True):
        kept = real.nonzero().flatten()
        clip = waveform[kept[0] : kept[-1] + 1] if len(kept) else waveform[:0]
        clips.append(torch.nn.functional.pad(clip, (0, max(_SHORTEST_WAVEFORM - len(clip), 0)))[None])
    return clips


def _sentence_pooling(source: str, revision: str | None) -> str | None:
    if not source:
        return None
    try:
        path = cached_file(source, "1_Pooling/config.json", revision=revision)
    except OSError:  # Most models have no such file.
        return None
    try:
        declared = json.loads(Path(path).read_text(encoding="utf-8"))
        modes = [key.removeprefix("pooling_mode_") for key, value in declared.items() if value is True]
    except (ValueError, AttributeError) as error:
        raise IncrementalError(
            f"Expected a JSON object in {path}, but could not read one ({error}). Repair it, or name a `pooling`."
        ) from error
    modes.append(str(declared.get("pooling_mode")))
    return next((_SENTENCE_POOLINGS[mode] for mode in modes if mode in _SENTENCE_POOLINGS), "mean")
