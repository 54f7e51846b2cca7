"""Elastic Weight Consolidation."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hf_incremental.protect.importance import fitted_to

# λ times the mean importance, before any adaptation. Importance itself varies by orders of magnitude between models.
START = 0.1


class ElasticPenalty:
    """R(w) = Σ λ/2 · F · (w − w_old)² (eq. 1), around the weights that the model has when this is created."""

    def __init__(self, model: nn.Module, importance: Mapping[str, Tensor], strength: float | None = None) -> None:
        self._model = model
        self._fisher = {name: values.to(weights.device) for name, weights, values in fitted_to(model, importance)}
        self._anchors = {name: model.get_parameter(name).detach().clone() for name in self._fisher}
        total = sum(float(values.sum()) for values in self._fisher.values())
        weights = sum(values.numel() for values in self._fisher.values())
        self.strength = START * weights / (total or 1.0) if strength is None else strength
        """λ."""

    @torch.no_grad()
    def add_gradient(self, scale: Tensor | float = 1.0) -> None:
        """Add ∂R/∂w to the gradients, which spares autograd three copies of the model. `scale` is the loss scale."""
        for name, fisher in self._fisher.items():
            parameter = self._model.get_parameter(name)
            pull = (parameter - self._anchors[name]).mul_(fisher).mul_(self.strength * scale)
            parameter.grad = pull if parameter.grad is None else parameter.grad.add_(pull)
