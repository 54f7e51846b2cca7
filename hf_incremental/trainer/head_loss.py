"""The user's loss as a function of a classifier's logits, so that the final head can be fitted to it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.architecture import unwrapped
from hf_incremental.backend.overrides import replaced
from hf_incremental.data import Batch, evaluating, on_device
from hf_incremental.data.sampling import fixed_seed
from hf_incremental.strategies.context import HeadLoss, TaskContext

MIN_ROWS = 8
_TOLERANCE = 1e-3


def head_loss(context: TaskContext, backward: Callable[[Batch], object]) -> HeadLoss | None:
    """None if it is the task type's own. `backward` takes a batch through the user's loss and a backward pass."""
    task, names, order = context.task_type, context.examples.names, context.new.lengths.argsort().tolist()
    rows, generator = max(MIN_ROWS, len(names)), torch.Generator().manual_seed(0)
    # Every label occurs, since one alone may have a weight.
    given = task.label_tensors(context.new.targets[:1], names, {})["labels"]
    labels, logits = torch.arange(rows) % len(names), torch.randn(rows, len(names), generator=generator)
    if given.is_floating_point():
        labels = functional.one_hot(labels, len(names)).float().view(rows, *given.shape[1:])
    real = {label: at for at, target in enumerate(context.new.targets) for label in task.labels_of(target)}
    positions = torch.tensor([real.get(names[at % len(names)], -task.has_labels) for at in range(rows)])
    with torch.enable_grad():
        losses = task.per_example_loss({"logits": logits.requires_grad_()}, {"labels": labels})
        plain = torch.autograd.grad(losses.sum(), logits)[0]
    own = _Gradient(context, order[0], backward)
    try:
        if _is_parallel(found := own(logits, labels, positions), plain):
            return None
        if _is_parallel(found, _Gradient(context, order[-1], backward)(logits, labels, positions)):
            return own
        problem = "it also depends on the texts or images"
    except Exception as error:  # The user's code may raise anything.
        problem = f"on made-up logits it raised {error!r}"
    logging.getLogger(__name__).warning(
        f"Your loss trains the model, but the final head is fitted with the plain one, because {problem}. To train "
        "the head with it too, set realign_head=False."
    )
    return None


def _is_parallel(first: Tensor, second: Tensor) -> bool:
    return bool((first / first.norm() - second / second.norm()).norm() < _TOLERANCE)


class _Gradient:
    """Runs the loss on copies of one real example, with the head's output replaced. The body runs only once."""

    def __init__(self, context: TaskContext, example: int, backward: Callable[[Batch], object]) -> None:
        self._context, self._backward, self._outputs = context, backward, dict[tuple[str, ...], Any]()
        self._example = context.new.batch([example])
        self._body = unwrapped(context.model).base_model
        self._forward = self._body.forward

    @cached_property
    def _extras(self) -> Batch:
        """Of every training example, and last of one that has none."""
        return self._context.training.inputs.extras([*range(len(self._context.training)), -1])

    @fixed_seed()
    @torch.enable_grad()
    def __call__(self, logits: Tensor, labels: Tensor, positions: Tensor) -> Tensor:
        model, rows, like = self._context.model, len(logits), self._context.task_type.output_layer().weight
        leaf = logits.detach().to(like.device).requires_grad_()
        inputs = {key: value.expand(rows, *value.shape[1:]) for key, value in self._example.items()}
        inputs |= {key: values[positions] for key, values in self._extras.items()}
        inputs["labels"] = labels.view(inputs["labels"].shape)

        def replace_logits(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return leaf.clone() if output.ndim == 2 else leaf[:, None].repeat(1, output.shape[1], 1)

        def run_body(*args: Any, **kwargs: Any) -> Any:
            if (key := tuple(kwargs)) not in self._outputs:
                args, kwargs = recursively_apply(lambda value: value[:1], (args, kwargs))
                self._outputs[key] = torch.no_grad()(self._forward)(*args, **kwargs)
            return recursively_apply(lambda value: value.expand(rows, *value.shape[1:]), self._outputs[key])

        with ExitStack() as undo:
            undo.enter_context(evaluating(model))
            undo.enter_context(self._context.task_type.output_layer().register_forward_hook(replace_logits))
            if self._body is not unwrapped(model):
                undo.enter_context(replaced(self._body, forward=run_body))
            undo.callback(model.zero_grad)
            self._backward(on_device(inputs, like))
        assert leaf.grad is not None, "no gradient reached the logits"
        return leaf.grad.float().cpu()
