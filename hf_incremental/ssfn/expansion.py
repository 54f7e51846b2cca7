"""The random layers of the exact update. They read nothing that is learned, so their statistics add up."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from hf_incremental.backend.products import linear
from hf_incremental.ssfn.network import draw_random, unit_length
from hf_incremental.ssfn.settings import SSFNSettings, check_nodes

DEFAULT_LAYERS = 4
# Few inputs need few nodes.
_NODES_PER_INPUT, _NARROWEST, _WIDEST = 32, 128, 1024
# Layers that read only the layer before them lose detail at each step, so each reads the inputs too, and more strongly.
_PREVIOUS_LAYER_WEIGHT = 0.5


@dataclass(frozen=True)
class Expansion:
    """Maps inputs to the nodes of all layers, side by side. Layer 0 is linear."""

    num_inputs: int
    width: int
    num_layers: int
    seed: int

    @classmethod
    def planned(cls, settings: SSFNSettings, num_inputs: int) -> Expansion:
        """The layers that ``settings`` asks for."""
        width = settings.width or min(max(_NODES_PER_INPUT * num_inputs, _NARROWEST), _WIDEST)
        num_layers = DEFAULT_LAYERS if settings.num_layers is None else settings.num_layers
        expansion = cls(num_inputs, int(width), int(num_layers), int(settings.seed))
        check_nodes(expansion.ends[-1])
        return expansion

    @property
    def ends(self) -> list[int]:
        """For each depth, the number of nodes up to and including that layer."""
        linear = min(self.num_inputs, 2 * max(self.width, _WIDEST))
        return [linear + layer * self.width for layer in range(self.num_layers + 1)]

    def __call__(self, inputs: Tensor) -> Tensor:
        randoms = _random_matrices(self, inputs.dtype, inputs.device)
        layers = [inputs if self.ends[0] == self.num_inputs else inputs @ randoms[0].T]
        source = direction = unit_length(inputs)
        for random in randoms[1:]:
            layer = unit_length(linear(source, random).relu_())
            layers.append(layer)
            drift_compensated = _PREVIOUS_LAYER_WEIGHT * unit_length(layer - layer.mean(1, keepdim=True))
            source = torch.cat([direction, drift_compensated], dim=1)
        return torch.cat(layers, dim=1)


@lru_cache(maxsize=2)
def _random_matrices(expansion: Expansion, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    shapes = [(expansion.ends[0], expansion.num_inputs), (expansion.width, expansion.num_inputs)]
    shapes += [(expansion.width, expansion.num_inputs + expansion.width)] * (expansion.num_layers - 1)
    with torch.inference_mode(False):  # The cache outlives the caller's mode.
        return [
            draw_random(*shape, expansion.seed, layer).to(device, dtype)
            for layer, shape in enumerate(shapes[: expansion.num_layers + 1])
        ]
