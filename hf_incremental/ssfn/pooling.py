"""Turning an encoder's hidden states into one vector a row, whatever padding the batch has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_incremental.data.padding import MASK, Batch
from hf_incremental.data.text_format import TextFormat
from hf_incremental.ssfn.network import unit_length
from hf_incremental.ssfn.pairs import pair_features
from hf_incremental.ssfn.token_rows import formatted, separated

POOLINGS = ("mean", "cls", "last", "max", "weighted_mean", "mean_sqrt_len")

# The span of one frame in the wav2vec2 family, whose convolutions fail on anything shorter.
_SHORTEST_WAVEFORM = 400
# The length of the embedding, beside one for each earlier depth: it is what the encoder was trained for.
_EMBEDDING_WEIGHT = 1.5


@dataclass(frozen=True)
class Features:
    """The means of the encoder's hidden states at ``depths``, then its embedding, side by side.

    Under ``pairs``, a comparison of the embeddings of each row's two texts instead.
    """

    encoder: PreTrainedModel
    pooling: str
    projection: nn.Module
    depths: Sequence[float]
    text_format: TextFormat
    pairs: bool

    def __call__(self, inputs: Batch) -> Tensor:
        if "input_values" in inputs and inputs["input_values"].ndim == 2:
            # wav2vec2's group norm sees padding even when it is masked, so each waveform goes alone.
            clips = _unpadded_waveforms(inputs["input_values"], inputs.get(MASK))
            return torch.cat([self._encoded({"input_values": clip}, self.depths) for clip in clips])
        if "input_ids" not in inputs:
            return self._encoded(inputs, self.depths)
        # ONNX has no stable sort, and an exported tokenizer pads on the right.
        if MASK in inputs and not torch.compiler.is_exporting():
            inputs = _padded_on_the_right(inputs)
        if self.pairs:
            embeddings = self._encoded(separated(inputs, self.text_format), ()) / _EMBEDDING_WEIGHT
            return pair_features(*embeddings.unflatten(0, (2, -1)))
        return self._encoded(formatted(inputs, self.text_format), self.depths)

    def _encoded(self, inputs: Batch, depths: Sequence[float]) -> Tensor:
        encoder = self.encoder
        inputs = {name: one.to(encoder.dtype) if one.is_floating_point() else one for name, one in inputs.items()}
        no_cache = {"use_cache": False} if getattr(encoder.config, "use_cache", False) else {}
        result = encoder(**inputs, **no_cache, output_hidden_states=True, return_dict=True)
        mask, skip = inputs.get(MASK), self.text_format.unpooled
        layers = sorted({round(depth * (len(result.hidden_states) - 1)) for depth in depths})
        parts = [unit_length(pool(result.hidden_states[layer], mask, "mean", skip)) for layer in layers]
        if self.pooling == "pooler":
            pooled = result.pooler_output.float()
        else:
            pooled = torch.cat([pool(result.last_hidden_state, mask, one, skip) for one in self.pooling.split("+")], 1)
        weight = next(self.projection.parameters(), pooled)
        parts.append(_EMBEDDING_WEIGHT * unit_length(self.projection(pooled.to(weight)).to(pooled)))
        return torch.cat(parts, dim=1)


def pool(states: Tensor, mask: Tensor | None, pooling: str, skip: int = 0) -> Tensor:
    """One vector a row from right-padded tokens, without the first ``skip``, or from a convolutional feature map."""
    states = states.float()
    if states.ndim == 4:
        states = states.flatten(2).transpose(1, 2)
    # A mask of another length belongs to the input before it was subsampled, and says nothing about these states.
    if mask is None or mask.shape != states.shape[:2]:
        mask = states.new_ones(states.shape[:2])
    last = mask.sum(1).long().clamp_min(1) - 1
    # A text that is all prompt keeps its last token.
    first = last.clamp_max(skip)
    if pooling in ("cls", "last"):
        return states[torch.arange(states.shape[0], device=states.device), first if pooling == "cls" else last]
    positions = torch.arange(states.shape[1], device=states.device)
    left_out = ((mask == 0) | (positions < first[:, None])).unsqueeze(-1)
    if pooling == "max":
        return states.masked_fill(left_out, -torch.inf).amax(1)
    states, weights = states.masked_fill(left_out, 0), (~left_out).float()
    if pooling == "weighted_mean":
        weights = weights * (positions + 1)[:, None]
        states = states * weights
    total = weights.sum(1).clamp_min(1)
    return states.sum(1) / (total.sqrt() if pooling == "mean_sqrt_len" else total)


def _padded_on_the_right(inputs: Mapping[str, Tensor]) -> Batch:
    """Padding on the left shifts the positions of BERT's and GPT-2's tokens, and so their features."""
    order = (inputs[MASK] == 0).argsort(dim=1, stable=True)
    return {name: value.gather(1, order) if value.shape == order.shape else value for name, value in inputs.items()}


def _unpadded_waveforms(waveforms: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Batches of one waveform. Some feature extractors give no mask; zeros at either end are then the padding."""
    clips = []
    for waveform, real in zip(waveforms, waveforms if mask is None else mask, strict=True):
        kept = real.nonzero().flatten()
        clip = waveform[kept[0] : kept[-1] + 1] if len(kept) else waveform[:0]
        clips.append(torch.nn.functional.pad(clip, (0, max(_SHORTEST_WAVEFORM - len(clip), 0)))[None])
    return clips
