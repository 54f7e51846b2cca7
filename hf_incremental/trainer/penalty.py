"""Add the strategies' penalties to whatever loss is made of the model's outputs.

They enter through the outputs' own gradients, so they hold under any `compute_loss` or `training_step`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from hf_incremental.errors import IncrementalError
from hf_incremental.trainer.task import Task

Weight = Tensor | float


class _Joined(torch.autograd.Function):
    """Passes tensors on. Once a gradient reaches any of them, the penalty gets one too."""

    @staticmethod
    def forward(
        context: Any, weights: Callable[[bool], tuple[Weight, Weight]], penalty: Tensor, *outputs: Tensor
    ) -> tuple[Tensor, ...]:
        context.weights, context.like = weights, penalty.detach()
        context.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, of_penalty = context.weights(any(one is not None and one.ndim for one in gradients))
        scaled = (None if gradient is None else gradient * weight for gradient in gradients)
        return None, torch.ones_like(context.like) * of_penalty, *scaled


class Penalties:
    def __init__(self, task: Task) -> None:
        self._task, self._is_inside, self._was_applied = task, False, False
        self._passes: list[None] = []
        """The forward passes that no backward pass has followed yet. They share the batch's penalty."""
        self.saw_own_loss = False
        """Whether a loss was made of other outputs than the model's own loss."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        model = self._task.context.model
        with ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(lambda *_: setattr(self, "_is_inside", True)))
            hooks.enter_context(model.register_forward_hook(self._after_model, always_call=True))
            if self._task.task_type.has_head:
                hooks.enter_context(self._task.task_type.output_layer().register_forward_hook(self._after_head))
            yield

    def begin(self, weight: Weight, of_penalty: Weight) -> None:
        """A batch, whose loss and whose penalty have these weights."""
        self._weights, self._passes = (weight, of_penalty), []

    def check_applied(self) -> None:
        if not self._was_applied and self._task.uses("penalty"):
            raise IncrementalError(
                "`training_step` or `compute_loss` made no loss of the model's outputs for the batch that it was "
                "given, so distillation cannot be added. Run the model on that batch as it is, or set distill='none'."
            )
        self._was_applied = False

    def _after_head(self, _: nn.Module, __: object, logits: Tensor) -> Tensor:
        """For a loss that runs the model's parts by itself."""
        return logits if self._is_inside else self._joined({"logits": logits})["logits"]

    def _after_model(self, _: nn.Module, __: object, outputs: Any) -> Any:
        self._is_inside = False
        return self._joined(outputs)

    @torch.compiler.disable
    def _joined(self, outputs: Any) -> Any:
        context, tensors = self._task.context, list[Tensor]()
        if not (torch.is_grad_enabled() and context.step and context.step.batch):
            return outputs
        parts = dict(outputs) if isinstance(outputs, Mapping) else outputs
        recursively_apply(tensors.append, parts, test_type=_needs_gradient)
        rows, first = len(context.step.positions), next((one for one in tensors if one.ndim), None)
        if not tensors or (rows and first is not None and len(first) != rows):
            return outputs
        named = outputs if isinstance(outputs, Mapping) else {"logits": first}
        with torch.autocast(tensors[0].device.type, enabled=False):
            terms = [strategy.penalty(context, context.step.batch, named) for strategy in self._task.strategies]
        penalty = sum((term for term in terms if term is not None), tensors[0].new_zeros((), dtype=torch.float32))
        (weight, of_penalty), passes = self._weights, self._passes
        passes.append(None)

        def weights(is_own_loss: bool) -> tuple[Weight, Weight]:
            self._was_applied, self._passes = True, []
            self.saw_own_loss |= is_own_loss
            return weight, of_penalty / len(passes)

        joined = iter(_Joined.apply(weights, penalty, *tensors))
        parts = recursively_apply(lambda _: next(joined), parts, test_type=_needs_gradient)
        if not isinstance(outputs, dict):
            return parts
        for key, value in parts.items():
            outputs[key] = value
        return outputs


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
