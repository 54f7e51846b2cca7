"""How linear layers answer fixed inputs. Quantising or merging changes their weights' signs, but hardly these."""

import base64
import hashlib
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_incremental.backend.quantisation import quantisation_of
from hf_incremental.backend.sharding import whole_layer
from hf_incremental.data.inference import evaluating

_INPUTS = _OUTPUTS = 32
_PROJECTIONS = 16
# Relative errors. 16 bits give about 0.3%, and 4 bits 9 to 15%. Unrelated weights differ by 140%.
_ROUNDING, _QUANTISING = 0.015, 0.5
_STANDARD_ERRORS = 3
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer\b|\._checkpoint_wrapped_module\b")
_PLAIN = "plain"


@dataclass
class Linear:
    base: nn.Linear | Conv1D
    adapted: nn.Module | None
    """The adapter's layer around it."""

    @property
    def precision(self) -> str:
        return quantisation_of(self.base) or _PLAIN

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and inputs, which a quantised weight does not show."""
        base = self.base
        return (base.out_features, base.in_features) if isinstance(base, nn.Linear) else (base.nf, base.nx)

    @torch.no_grad()
    def outputs(self, dtype: torch.dtype, rows: int, with_adapter: bool = False) -> np.ndarray:
        """The first `rows`, summed in groups. Running a layer serves every kind of adapter and of quantisation.
        `dtype` is the model's."""
        layer = self.adapted if with_adapter and self.adapted else self.base
        with whole_layer(layer), evaluating(layer):
            weight = cast(Tensor, self.base.weight)
            dtype = weight.dtype if self.precision == _PLAIN and weight.dtype.itemsize > 1 else dtype
            inputs = torch.from_numpy(_fixed_signs(_INPUTS, self.shape[1])).to(weight.device, dtype)
            with torch.autocast(weight.device.type, enabled=False):
                found = layer(inputs[None])[0, :, :rows].float()
        padded = nn.functional.pad(found, (0, -found.shape[1] % _OUTPUTS))
        return padded.view(_INPUTS, -1, _OUTPUTS).sum(1).flatten().cpu().numpy()


def plain_name(name: str) -> str:
    """Of a module or a tensor, without an adapter or activation checkpointing."""
    return _WRAPPERS.sub("", name)


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    """Those of the base model, by their plain names. Modules that an adapter trains in full are left out."""
    found: dict[str, Linear] = {}

    def visit(name: str, module: nn.Module) -> None:
        children = dict(module.named_children())
        if isinstance(base := children.get("base_layer", module), nn.Linear | Conv1D):
            found[plain_name(name)] = Linear(base, None if base is module else module)
        elif base is module and "original_module" not in children:
            for part, child in children.items():
                visit(f"{name}.{part}".removeprefix("."), child)

    visit("", model)
    return found


@dataclass
class Response:
    """A few numbers about one layer's outputs."""

    precision: str
    rows: int
    """An output layer may gain more, with new tokens."""
    norm: float
    projections: np.ndarray
    """Of the base layer's outputs: onto fixed directions, and last onto `direction`."""
    change: np.ndarray
    """The same of what the adapter adds to them."""
    direction: np.ndarray
    """The signs of that. Along them, a small change stands out from the noise of quantisation."""

    @classmethod
    def of(cls, layer: Linear, dtype: torch.dtype) -> Response:
        outputs = layer.outputs(dtype, rows := layer.shape[0])
        change = np.zeros_like(outputs)
        # An adapter that needs further inputs, as Poly does, cannot be merged either.
        with suppress(TypeError, ValueError):
            change = layer.outputs(dtype, rows, with_adapter=True) - outputs if layer.adapted else change
        direction = change < 0
        norm = float(np.linalg.norm(outputs)) or 1.0
        return cls(
            layer.precision, rows, norm, _projected(outputs, direction), _projected(change, direction), direction
        )

    def encoded(self) -> str:
        numbers = np.array([self.norm, *self.projections, *self.change], "<f4").tobytes()
        content = numbers + np.packbits(self.direction).tobytes()
        return f"{self.precision} {self.rows} {base64.b64encode(content.rstrip(bytes(1))).decode()}"

    @classmethod
    def decoded(cls, text: str) -> Response:
        precision, rows, coded = text.split(" ")
        size = 4 * (2 * _PROJECTIONS + 3)
        content = base64.b64decode(coded).ljust(size + _INPUTS * _OUTPUTS // 8, bytes(1))
        numbers = np.frombuffer(content[:size], "<f4").astype(float)
        direction = np.unpackbits(np.frombuffer(content[size:], np.uint8), count=_INPUTS * _OUTPUTS).astype(bool)
        projections, change = np.split(numbers[1:], 2)
        return cls(precision, int(rows), numbers[0] or 1.0, projections, change, direction)


@dataclass
class Comparison:
    """A layer beside the response that it once gave."""

    response: Response
    precision: str
    moved: np.ndarray

    @classmethod
    def of(cls, layer: Linear, dtype: torch.dtype, response: Response) -> Comparison:
        moved = _projected(layer.outputs(dtype, response.rows), response.direction) - response.projections
        return cls(response, layer.precision, moved)

    @property
    def is_quantised(self) -> bool:
        """Then or now."""
        return {self.precision, self.response.precision} != {_PLAIN}

    def error(self, merged: bool) -> float:
        """Its relative distance from the base layer, or from that with the adapter `merged`."""
        left = (self.moved - merged * self.response.change)[:-1]
        return float(np.sqrt(np.mean(left**2))) / self.response.norm

    def is_close(self, merged: bool) -> bool:
        is_rounded_anew = self.precision != self.response.precision or (merged and self.is_quantised)
        return self.error(merged) <= (_QUANTISING if is_rounded_anew else _ROUNDING)


def holds_change(layers: Iterable[Comparison]) -> bool:
    """Whether the layers have moved at least half of the way that their adapter led, as far as the noise can show."""
    moved = expected = variance = 0.0
    for layer in layers:
        moved += layer.moved[-1] / layer.response.norm
        expected += layer.response.change[-1] / layer.response.norm
        variance += min(layer.error(merged=False), layer.error(merged=True)) ** 2
    return abs(moved - expected) <= expected / 2 + _STANDARD_ERRORS * math.sqrt(variance)


def _projected(outputs: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return np.vstack([_fixed_signs(_PROJECTIONS, len(outputs)), 1 - 2.0 * direction]) @ outputs.astype(float)


def _fixed_signs(rows: int, columns: int) -> np.ndarray:
    # A library's random numbers may change with its version.
    content = hashlib.shake_128(f"{rows} {columns}".encode()).digest(rows * columns // 8)
    return 1 - 2.0 * np.unpackbits(np.frombuffer(content, np.uint8)).reshape(rows, columns)
