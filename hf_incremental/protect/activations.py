"""How strongly the shut-off weights' inputs are activated in a step, which sets β."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.module_tracker import ModuleTracker
from transformers.pytorch_utils import Conv1D

from hf_incremental.architecture import unwrapped
from hf_incremental.rows.padding import IGNORED, MASK

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
WATCHED = nn.Linear | Conv1D | _CONVOLUTIONS
# A pattern's weight in a sum. It keeps a sum over a million of them within float16's range.
_WEIGHT = 2.0**-12
_AUTOGRAD = ModuleTracker()


def readers_of(layer: Any, mask: Tensor) -> Tensor:
    """How many shut-off weights read each of a layer's inputs. Those of a convolution are its channels."""
    if isinstance(layer, _CONVOLUTIONS):
        return mask.flatten(2).unflatten(0, (layer.groups, -1)).sum((1, 3)).flatten()
    return mask.sum(1 if isinstance(layer, Conv1D) else 0)


class Activations:
    """Sums over all of a step's batches, so that accumulation and many processes give the β of one large batch.

    A hook launches two kernels, or none for an input that the previous layer read too. The rest waits for `sums`.
    """

    def __init__(self, model: Any, readers: Mapping[str, Tensor], device: torch.device, hooks: ExitStack) -> None:
        self.paused = False
        self._device = device
        shares = [counts.to(device) / counts.sum().to(device) for counts in readers.values()]
        self._shares = pad_sequence(shares, batch_first=True) if shares else torch.zeros(0, 0)
        self._found: list[tuple[int, Tensor, Tensor]] = []
        self._latest: tuple[Tensor, int, Tensor, Tensor] | None = None
        """The latest input, its version, its sum and its patterns' weights."""
        self._note_padding(model, (), {})
        for index, name in enumerate(readers):
            layer = model.get_submodule(name)
            watch = partial(self._watch, index, isinstance(layer, _CONVOLUTIONS))
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        hooks.enter_context(model.register_forward_pre_hook(self._note_padding, with_kwargs=True))
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            hooks.enter_context(unwrapped(model).get_encoder().register_forward_hook(self._note_encoded))

    def sums(self) -> Tensor:
        """For each layer, ΣΦ/n and m of eq. 18 since the last call, in the same unit."""
        groups = defaultdict(list)
        for index, total, weights in self._found:
            groups[len(total), total.dtype, weights].append((index, total))
        self._found, self._latest = [], None
        sums = torch.zeros(2, len(self._shares), device=self._device)
        for (width, _, weights), group in groups.items():
            layers = torch.tensor([index for index, _ in group]).to(self._device, non_blocking=True)
            totals = torch.stack([total for _, total in group]).to(self._device)
            sums[0].index_add_(0, layers, (totals * self._shares[layers, :width]).sum(1))
            sums[1].index_add_(0, layers, weights.sum(dtype=torch.float32).to(self._device).expand(len(layers)))
        return sums

    def _note_padding(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._inputs, self._encoded = kwargs, None
        self._masks = {"source": kwargs.get(MASK)}
        self._weights: dict[Any, Tensor] = {}
        self._latest = None

    def _note_encoded(self, encoder: nn.Module, args: Any, output: Any) -> None:
        """From here on, all but the encoder's own output is padded like the targets."""
        mask, labels = self._inputs.get(f"decoder_{MASK}"), self._inputs.get("labels")
        if mask is None and labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            mask = labels != IGNORED
        self._masks["target"], self._encoded = mask, output[0].data_ptr()

    @torch.compiler.disable
    def _watch(self, index: int, has_channels: bool, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Activation checkpointing runs a layer again in the backward pass.
        if self.paused or not layer.training or _AUTOGRAD.is_bw:
            return
        given, latest = inputs[0], self._latest
        if not (latest and latest[0] is given and latest[1] == given._version):
            values = given.detach().movedim(1, -1) if has_channels else given.detach()
            # A CPU's products in 16 bits are slow.
            values = values.abs().float() if values.is_cpu else values.abs()
            weights = self._weights_of(values, is_source=self._encoded in (None, given.data_ptr()))
            # `out` keeps autocast from making a copy in another precision.
            total = torch.mv(values.flatten(0, -2).T, weights, out=values.new_empty(values.shape[-1]))
            latest = self._latest = given, given._version, total, weights
        self._found.append((index, latest[2], latest[3]))

    def _weights_of(self, values: Tensor, is_source: bool) -> Tensor:
        """Zero for each pattern that is padding."""
        patterns = values.shape[:-1]
        key = patterns, values.dtype, values.device, is_source
        if key not in self._weights:
            masks = (self._masks.get(side) for side in (["source"] if is_source else ["target", "source"]))
            fitting = (mask for mask in masks if isinstance(mask, Tensor) and patterns in (mask.shape, (mask.numel(),)))
            mask = next(fitting, None)
            tokens = values.new_ones(patterns) if mask is None else mask.to(values)
            self._weights[key] = tokens.flatten() * _WEIGHT
        return self._weights[key]
