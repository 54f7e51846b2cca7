"""How strongly the shut-off weights' inputs are activated in a step, which sets β."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.module_tracker import ModuleTracker
from transformers.pytorch_utils import Conv1D

from hf_incremental.architecture import unwrapped
from hf_incremental.backend.private import version
from hf_incremental.data.padding import IGNORED, MASK
from hf_incremental.types import Model

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
WATCHED = nn.Linear | Conv1D | _CONVOLUTIONS
# A pattern's weight in a sum. It keeps a sum over a million of them within float16's range.
_WEIGHT = 2.0**-12
# Inputs of at most so many values wait, until one shape's have so many. On a CPU they would leave the cache.
_SMALL, _CPU_SMALL, _WAITING = 2**24, 0, 2**26
_AUTOGRAD = ModuleTracker()


def readers_of(layer: Any, mask: Tensor) -> Tensor:
    """How many shut-off weights read each of a layer's inputs. Those of a convolution are its channels."""
    if isinstance(layer, _CONVOLUTIONS):
        return mask.flatten(2).unflatten(0, (layer.groups, -1)).sum((1, 3)).flatten()
    return mask.sum(1 if isinstance(layer, Conv1D) else 0)


class _Input(NamedTuple):
    values: Tensor
    version: int | None
    layers: list[int]
    """Those that read it one after another, as attention's projections do."""


class Activations:
    """Sums over all of a step's batches, so that accumulation and many processes give the β of one large batch.

    With small batches an accelerator waits for its kernels to be launched, so small inputs are summed many at once.
    """

    def __init__(
        self,
        model: Model,
        readers: Mapping[str, Tensor],
        device: torch.device,
        hooks: ExitStack,
        is_paused: Callable[[], bool],
    ) -> None:
        self._is_paused = is_paused
        self._device = device
        shares = [counts.to(device) / counts.sum().to(device) for counts in readers.values()]
        self._shares = pad_sequence(shares, batch_first=True) if shares else torch.zeros(0, 0)
        self._waiting: dict[tuple[torch.Size, Tensor], list[_Input]] = defaultdict(list)
        self._found: dict[tuple[int, Tensor], list[tuple[list[list[int]], Tensor]]] = defaultdict(list)
        self._latest: _Input | None = None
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
        for key in list(self._waiting):
            self._add_up(key)
        found, self._found, self._latest = self._found, defaultdict(list), None
        sums = torch.zeros(2, len(self._shares), device=self._device)
        for (width, weights), group in found.items():
            readers = (layers for part, _ in group for layers in part)
            pairs = [(row, layer) for row, layers in enumerate(readers) for layer in layers]
            rows, layers = torch.tensor(pairs, dtype=torch.long).view(-1, 2).to(self._device, non_blocking=True).T
            totals = torch.cat([totals for _, totals in group]).to(self._device)[rows]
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
        if self._is_paused() or not layer.training or _AUTOGRAD.is_bw:
            return
        given, latest = inputs[0], self._latest
        if latest and latest.values is given and latest.version == version(given):
            latest.layers.append(index)
            return
        values = given.movedim(1, -1) if has_channels else given
        self._latest = _Input(values, version(values), [index])
        key = values.shape, self._weights_of(values, is_source=self._encoded in (None, given.data_ptr()))
        self._waiting[key].append(self._latest)
        if (
            version(values) is None
            or values.numel() > (_CPU_SMALL if values.is_cpu else _SMALL)
            or values.numel() * len(self._waiting[key]) > _WAITING
        ):
            self._add_up(key)

    @torch.no_grad()
    def _add_up(self, key: tuple[torch.Size, Tensor]) -> None:
        (shape, weights), inputs = key, self._waiting.pop(key)
        values = torch.stack([one.values for one in inputs]).abs_() if inputs[1:] else inputs[0].values.abs()
        values = values.to(weights.dtype).reshape(len(inputs), len(weights), shape[-1])
        # `out` keeps autocast from making a copy in another precision.
        totals = values.new_empty(len(inputs), 1, shape[-1])
        if inputs[1:]:
            torch.bmm(weights.expand(len(inputs), 1, -1), values, out=totals)
        else:
            torch.mv(values[0].T, weights, out=totals[0, 0])
        # An input that the model has overwritten meanwhile is left out, and its layers follow the others.
        readers = [one.layers if version(one.values) == one.version else [] for one in inputs]
        self._found[shape[-1], weights].append((readers, totals[:, 0]))

    def _weights_of(self, values: Tensor, is_source: bool) -> Tensor:
        """Zero for each pattern that is padding."""
        patterns = values.shape[:-1]
        key = patterns, values.dtype, values.device, is_source
        if key not in self._weights:
            masks = (self._masks.get(side) for side in (["source"] if is_source else ["target", "source"]))
            fitting = (mask for mask in masks if isinstance(mask, Tensor) and patterns in (mask.shape, (mask.numel(),)))
            mask = next(fitting, None)
            tokens = values.new_ones(patterns) if mask is None else mask.to(values)
            # A CPU's products in 16 bits are slow.
            self._weights[key] = (tokens.float() if values.is_cpu else tokens).flatten() * _WEIGHT
        return self._weights[key]
