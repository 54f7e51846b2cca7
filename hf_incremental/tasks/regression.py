"""One or more numbers an example."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.architecture import is_ssfn
from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import require_labels
from hf_incremental.errors import DataError
from hf_incremental.head import head_in_float32
from hf_incremental.strategies.alignment.regression import RegressionAlignment
from hf_incremental.strategies.alignment.strategy import Alignment
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.losses import Divergence
from hf_incremental.strategies.pseudo_rehearsal.strategy import RandomReplay
from hf_incremental.strategies.pseudo_rehearsal.unlabeled import UnlabeledReplay, like_new_rows
from hf_incremental.tasks.sequence import SequenceTask, as_lists, is_classifier
from hf_incremental.types import Model, Outputs

NO_ERROR = 1e-3


class Regression(SequenceTask):
    name = "regression"
    problem_type = "regression"
    file_target = "regression"
    decoder = "numbers"
    has_labels = False
    batch_size, min_steps, epoch_range = 16, 100, (3, 6)

    @classmethod
    def matches(cls, model: Model) -> bool:
        """A stock head with one output is a regression. An SSFN head may know a single label."""
        is_single = is_classifier(model) and model.config.num_labels == 1 and not is_ssfn(model)
        return super().matches(model) or (is_single and not model.config.problem_type)

    def _methods(self) -> tuple[list[Strategy], Alignment, Divergence]:
        return [UnlabeledReplay(like_new_rows), RandomReplay()], RegressionAlignment(), functional.mse_loss

    def _substitute(self, context: TaskContext) -> Examples:
        """A squared error has no gradient at the model's own prediction. One of 1 gives the Fisher information."""
        examples = super()._substitute(context)
        examples.targets = [[value + 1 for value in target] for target in examples.targets]
        return examples

    def targets(self, inputs: DatasetInputs, names: Sequence[str]) -> list[Any]:
        return self.file_targets(require_labels(inputs), names)

    def file_targets(self, labels: Sequence[Any], names: Sequence[str]) -> list[Any]:
        lists = as_lists(labels)
        width = len(names or lists[0])
        for position, row in enumerate(lists):
            if len(row) != width or not all(isinstance(value, int | float) for value in row):
                raise DataError(f"Row {position} has the target {row}. Expected numbers, {width} in each row.")
        return [[float(value) for value in row] for row in lists]

    def target_problem(self, targets: Sequence[Any], labels: Sequence[str]) -> str | None:
        fits = not super().target_problem(targets, labels) and all(len(target) == len(labels) for target in targets)
        fits = fits and all(isinstance(one, int | float) and math.isfinite(one) for row in targets for one in row)
        return None if fits else f"not a list of {len(labels)} finite numbers"

    def label_tensors(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Batch:
        return {"labels": torch.tensor(targets).squeeze(1)}

    def outputs(self, model: Model, batch: Batch) -> Outputs:
        with nullcontext() if is_ssfn(model) else head_in_float32(model):
            return super().outputs(model, batch)

    def per_example_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits = outputs["logits"].float()
        return functional.mse_loss(logits, batch["labels"].view_as(logits), reduction="none").mean(1)

    def answers(self, logits: Tensor) -> list[Any]:
        return logits.tolist()

    def loss_scale(self, loss: float, targets: Sequence[Any]) -> float:
        """On targets that the model gave itself it starts without error, so a rise is a share of their variance."""
        variance = float(torch.tensor(targets, dtype=torch.float64).var(0, correction=0).mean())
        return loss if loss > NO_ERROR * (variance or float(torch.tensor(targets).square().mean())) else variance

    def metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
        """The loss is the mean squared error."""
        errors = torch.tensor(predictions, dtype=torch.float64) - torch.tensor(targets, dtype=torch.float64)
        return {"loss": float(errors.square().mean())}
