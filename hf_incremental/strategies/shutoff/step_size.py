"""The paper's step size for plain gradient descent, as a callback for any `Trainer`."""

from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_incremental.config import check_range
from hf_incremental.errors import IncrementalError


def step_size(squared_norm: Tensor, rows: int) -> Tensor:
    """η = 1/‖Φ‖² (eq. 18), times the rows, since the paper's gradient is their sum and a model's is their mean."""
    return torch.where(squared_norm > 0, rows / squared_norm, 0)


class StepSizeCallback(TrainerCallback):
    """Steps each linear layer by `factor` times η, in place of `learning_rate` and its schedule.

    η is 1/‖Φ‖² (eq. 18), where Φ is the layer's input in the step, with a 1 for its bias. Clipping comes first, and
    `max_grad_norm=0` turns it off.

    Args:
        factor: The paper's loss is half the squared error, so a mean squared error takes 0.5.

    Example:
        >>> Trainer(network, TrainingArguments(optim="sgd", max_grad_norm=0), callbacks=[StepSizeCallback(0.5)])
    """

    def __init__(self, factor: float = 1.0) -> None:
        check_range("factor", factor, Real, 0)
        self.factor = factor
        self.sizes: dict[str, Tensor] = {}
        """Each layer's η in the latest step, for a loss that is a mean over rows."""
        self._hooks = ExitStack()
        self._inputs: dict[str, tuple[Tensor, int]] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.detach()
        _check_descent(kwargs["optimizer"].optimizer, args.world_size)
        for name, layer in _trained_layers(kwargs["model"]).items():
            self._hooks.enter_context(layer.register_forward_pre_hook(partial(self._watch, name)))

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.sizes = {name: step_size(*sums) for name, sums in self._inputs.items()}
        self._inputs.clear()
        # Layers share the optimizer's groups, so each one's η goes into its gradient.
        for name, size in self.sizes.items():
            for parameter in kwargs["model"].get_submodule(name).parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(size)
        for group in kwargs["optimizer"].param_groups:
            group["lr"] = self.factor

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.detach()

    def detach(self) -> None:
        """Take the hooks off the model. Only needed after training has ended with an exception."""
        self._hooks.close()
        self._inputs.clear()

    def _watch(self, name: str, layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        """Sum over all of a step's batches, so that accumulation gives the η of one large batch."""
        if layer.training:
            values = inputs[0].detach().float()
            ones = 0 if layer.bias is None else values.shape[:-1].numel()
            squared_norm, rows = self._inputs.get(name, (0, 0))
            self._inputs[name] = values.square().sum() + ones + squared_norm, len(values) + rows


def _check_descent(optimizer: torch.optim.Optimizer, processes: int) -> None:
    plain = type(optimizer) is torch.optim.SGD
    if not plain or any(group["momentum"] or group["weight_decay"] for group in optimizer.param_groups):
        found = "SGD with momentum or weight decay" if plain else type(optimizer).__name__
        raise IncrementalError(
            f"The paper's step size holds for plain gradient descent, and the optimizer is {found}. "
            "Use optim='sgd' and weight_decay=0, or leave out `StepSizeCallback`."
        )
    if processes > 1:
        raise IncrementalError("`StepSizeCallback` would give each process another step size. Run one process.")


def _trained_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
    }
    for name, layer in layers.items():
        if not isinstance(layer, nn.Linear):
            raise IncrementalError(
                f"The paper's step size holds for linear layers, and {name!r} is a trainable {type(layer).__name__}. "
                "Freeze all other layers, or leave out `StepSizeCallback`."
            )
    return layers
