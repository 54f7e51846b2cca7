"""The trained heads, as modules that map an encoder's features to logits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hf_incremental.ssfn.calibration import single_label_logits
from hf_incremental.ssfn.expansion import Expansion
from hf_incremental.ssfn.network import network_scores


class Head(nn.Module, ABC):
    """Named matrices, of which ``weight`` and ``bias`` make the scores.

    A single-label head also has a ``sharpness``, which turns its scores into logits. Other heads' scores are final.
    """

    weight: Tensor
    bias: Tensor
    sharpness: Tensor

    def __init__(self, matrices: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, matrix in matrices.items():
            # Parameters and not buffers: loading, sharding and fingerprints all treat them as the model's weights.
            self.register_parameter(name, nn.Parameter(matrix.contiguous(), requires_grad=False))

    def forward(self, features: Tensor) -> Tensor:
        # Least-squares weights are large and cancel one another, which half precision cannot follow.
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(features.device.type, enabled=False):
            scores = nn.functional.linear(self.nodes(features.to(dtype)), self.weight.to(dtype), self.bias.to(dtype))
        return single_label_logits(scores, self.sharpness) if hasattr(self, "sharpness") else scores

    @abstractmethod
    def nodes(self, features: Tensor) -> Tensor:
        """What ``weight`` reads."""


class ExactHead(Head):
    """One output layer on all the nodes of the random layers."""

    def __init__(self, matrices: Mapping[str, Tensor], expansion: Expansion) -> None:
        super().__init__(matrices)
        self.expansion = expansion

    def nodes(self, features: Tensor) -> Tensor:
        return self.expansion(features)


class LayerwiseHead(Head):
    """The paper's network, with its matrices named ``output_0 … output_L`` and ``random_1 … random_L``."""

    def nodes(self, features: Tensor) -> Tensor:
        matrices = {name: matrix.to(features.dtype) for name, matrix in self.named_parameters()}
        return network_scores(features, *split_layers(matrices))


def name_layers(outputs: list[Tensor], randoms: list[Tensor]) -> dict[str, Tensor]:
    """The paper's matrices under the names that they are stored by."""
    named = {f"output_{layer}": matrix for layer, matrix in enumerate(outputs)}
    return named | {f"random_{layer}": matrix for layer, matrix in enumerate(randoms, start=1)}


def split_layers(matrices: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The inverse of :func:`name_layers`."""
    layers = range(sum(name.startswith("output_") for name in matrices))
    return [matrices[f"output_{layer}"] for layer in layers], [matrices[f"random_{layer}"] for layer in layers[1:]]
