"""The trained layers that follow an encoder's pooling, such as Sentence Transformers' Dense modules."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hf_incremental.errors import CheckpointError
from hf_incremental.ssfn.network import unit_length

Layer = dict[str, Any]
"""A name from `LAYERS` under "type", and its arguments."""


class Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return unit_length(rows)


class Truncate(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, rows: Tensor) -> Tensor:
        return rows[:, : self.size]


ACTIVATIONS = ("Identity", "Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Mish", "Sigmoid", "Softplus")
LAYERS = {one.__name__: one for one in (nn.Linear, nn.LayerNorm, Normalize, Truncate)}
LAYERS |= {name: getattr(nn, name) for name in ACTIVATIONS}


def build_projection(layers: Sequence[Mapping[str, Any]]) -> nn.Sequential:
    """Without their weights. A configuration can name no other code than `LAYERS`."""
    if unknown := [layer.get("type") for layer in layers if layer.get("type") not in LAYERS]:
        raise CheckpointError(f"Expected layers among {sorted(LAYERS)}, but got {unknown}. Upgrade hf_incremental.")
    arguments = ({key: value for key, value in layer.items() if key != "type"} for layer in layers)
    return nn.Sequential(*(LAYERS[layer["type"]](**own) for layer, own in zip(layers, arguments, strict=True)))
