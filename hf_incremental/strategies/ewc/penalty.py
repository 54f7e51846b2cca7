"""Elastic Weight Consolidation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_incremental.backend.private import foreach
from hf_incremental.backend.sharding import local, part_for, reshard
from hf_incremental.strategies.fisher.importance import fitted_to

# λ times the mean importance, before any adaptation. Importance itself varies by orders of magnitude between models.
START = 0.1
# About so many weights share a fused update on an accelerator.
_GROUP = 2**26


class ElasticPenalty:
    """R(w) = Σ λ/2 · F · (w − w_old)² (eq. 1), around the weights that the model has when this is created."""

    def __init__(self, model: nn.Module, importance: Mapping[str, Tensor], strength: float | None = None) -> None:
        self._model = model
        self._terms: dict[str, tuple[Tensor, Tensor]] = {}
        self._groups: list[list[Any]] = []
        total, weights = 0.0, 0
        reshard(model)
        for name, parameter, values in fitted_to(model, importance):
            self._terms[name] = local(parameter).to("cpu", copy=True), part_for(parameter, values).cpu()
            total, weights = total + float(values.sum()), weights + values.numel()
        self.strength = START * weights / (total or 1.0) if strength is None else strength
        """λ."""

    def place(self) -> None:
        """Put the anchors and the importance with their parameters, as those now are."""
        self._groups, size = [[]], 0
        for name, values in self._terms.items():
            parameter = self._model.get_parameter(name)
            anchor, fisher = (part_for(parameter, one) for one in values)
            # float16 would round most importance to zero.
            fisher = fisher if parameter.dtype == torch.float16 else fisher.to(parameter.dtype)
            self._terms[name] = anchor.to(parameter.dtype), fisher
            if size > (0 if anchor.is_cpu else _GROUP):
                self._groups.append([])
                size = 0
            self._groups[-1].append((parameter, local(parameter), *self._terms[name]))
            size += anchor.numel()

    @torch.no_grad()
    def add_gradient(self, scale: Tensor | None = None) -> None:
        """Add ∂R/∂w to the gradients, which spares autograd three copies of the model. `scale` is the loss scale."""
        if not self._groups:
            self.place()
        for group in filter(None, self._groups):
            parameters, weights, anchors, fisher = zip(*group, strict=True)
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            moves = foreach("sub", weights, anchors)
            if scale is not None:
                foreach("mul_", moves, scale)
            foreach("addcmul_", [local(parameter.grad) for parameter in parameters], moves, fisher, value=self.strength)
