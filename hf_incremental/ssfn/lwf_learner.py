"""``update="lwf"``: the paper's network and its Algorithm 1, which keep nothing of a task but weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_incremental.ssfn.evidence import LeastSquares
from hf_incremental.ssfn.heads import Head, LayerwiseHead, name_layers, split_layers
from hf_incremental.ssfn.learner import Learner
from hf_incremental.ssfn.lwf import adapt_network
from hf_incremental.ssfn.network import constrained_output, draw_random, fit_network, ridge_output, unit_length
from hf_incremental.ssfn.settings import REGRESSION, SSFNSettings
from hf_incremental.ssfn.targets import Batch, join_batches, labels_of

PAPER_WIDTH = 1000
# Equation 11 multiplies η by λ, so at the paper's λ a later task's labels get the ridge that the evidence chose. A
# first task has no such factor and takes that ridge whole: with less, it overfits where rows are fewer than nodes.
_LATER_RIDGE_SHARE = 0.1


class LwFLearner(Learner):
    """The rows added between two solves are one task. Their features are held until then: each layer reads them."""

    def __init__(self, settings: SSFNSettings, problem_type: str, device: torch.device | str = "cpu") -> None:
        super().__init__(settings, problem_type, device)
        self._waiting: list[Batch] = []
        self._outputs: list[Tensor] = []
        self._randoms: list[Tensor] = []
        # For calibration, each label's share of its last task's rows, held-out error and variance.
        self._quality = torch.zeros(0, 3, dtype=torch.float64, device=self.device)

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"quality": self._quality.tolist()}

    def restore(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """``tensors`` are the matrices of the head."""
        super().restore(tensors, metadata)
        matrices = {name: matrix.to(self.device, torch.float64) for name, matrix in tensors.items()}
        self._outputs, self._randoms = split_layers(matrices)
        self._quality = self._quality.new_tensor(metadata["quality"])

    def _add(self, batch: Batch) -> None:
        self._waiting.append(batch)

    def _finish_task(self) -> None:
        if not self._waiting or not self.labels:
            return
        features, targets = join_batches(self._waiting, self.labels)
        inputs, settings, old = features.double(), self.settings, len(self._quality)
        taught = set(labels_of(self._waiting))
        present = torch.tensor([label in taught for label in self.labels], device=self.device)
        width, seed = settings.width or PAPER_WIDTH, settings.seed
        ridge, quality = self._probe(inputs, targets, width)

        def ridge_for(layer: Tensor) -> float:
            return ridge * (float(layer.square().sum(1).mean()) or 1.0)

        def fit_ridge(layer: Tensor, wanted: Tensor) -> Tensor:
            return ridge_output(layer, wanted, ridge_for(layer))

        if self._outputs:
            self._outputs, self._randoms = adapt_network(
                self._outputs,
                self._randoms,
                inputs,
                targets,
                present[:old],
                ridge_for=ridge_for,
                forgetting_factor=settings.forgetting_factor,
                num_layers=len(self._randoms) if settings.num_layers is None else settings.num_layers,
                width=width,
                seed=seed,
            )
        else:
            fit = constrained_output if settings.constrained else fit_ridge
            self._outputs, self._randoms = fit_network(
                inputs, targets, fit, num_layers=settings.num_layers, width=width, seed=seed
            )
        quality[:old] = quality[:old].where(present[:old, None], self._quality)
        self._quality, self._waiting = quality, []
        self.summary = {"depth": len(self._randoms), "ridge": ridge, "widths": [len(r) for r in self._randoms]}

    def _head(self, outputs: list[int]) -> Head:
        share, held_out, variance = self._quality.T
        matrices = self._calibrated(
            torch.diag(torch.ones_like(share)),
            torch.zeros_like(share),
            outputs,
            share=share,
            held_out=held_out,
            variance=variance,
        )
        return LayerwiseHead(matrices | name_layers(self._outputs, self._randoms))

    def _probe(self, inputs: Tensor, targets: Tensor, width: int) -> tuple[float, Tensor]:
        """The task's ridge and each label's quality, from the first layer's random nodes alone.

        The other nodes carry scores that were fitted to these very rows, and would make any ridge look too large.
        """
        random = draw_random(width, inputs.shape[1], self.settings.seed, 1).to(inputs)
        nodes = unit_length((inputs @ random.T).relu())
        problem = LeastSquares.of(nodes, targets)
        best = problem.best_ridge()
        share, held_out = targets.mean(0), problem.fit(best).held_out_cost(width)
        ridge = self.settings.ridge or best * (
            _LATER_RIDGE_SHARE if self._outputs and self.problem_type != REGRESSION else 1
        )
        return ridge, torch.stack([share, held_out, (targets - share).square().sum(0)], dim=1)
