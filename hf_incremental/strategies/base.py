"""The shape of every method."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from hf_incremental.data import Batch
from hf_incremental.state import State
from hf_incremental.strategies.context import TaskContext
from hf_incremental.types import Outputs


class Strategy:
    """A method that takes part in a task. Its hooks are listed in their order, and each does nothing by default.

    Example:
        >>> class L2(Strategy):
        ...     def before_task(self, context):
        ...         self.old = [weight.detach().clone() for weight in context.model.base_model.parameters()]
        ...
        ...     def penalty(self, context, batch, outputs):
        ...         pairs = zip(context.model.base_model.parameters(), self.old)
        ...         return sum((weight - old).square().sum() for weight, old in pairs)
        >>> IncrementalTrainer(model, args, train_dataset=rows, strategies=[L2()]).train()
    """

    settings: tuple[str, ...] = ()
    """The fields of `IncrementalConfig` that it reads. Setting one that no strategy reads gets a warning."""

    def select_examples(self, context: TaskContext) -> None:
        """Choose what is trained on and what is held out. It must not change the model."""

    def before_task(self, context: TaskContext) -> None:
        """Note what the model does now, and ready it for training."""

    def while_training(self, context: TaskContext) -> AbstractContextManager[object]:
        """A context around the training loop, entered before the model is wrapped or sharded."""
        return nullcontext()

    def before_step(self, context: TaskContext) -> None:
        """Before the first batch of an optimizer step."""

    def before_batch(self, context: TaskContext, batch: Batch) -> None:
        """It may change the batch in place."""

    def penalty(self, context: TaskContext, batch: Batch, outputs: Outputs) -> Tensor | None:
        """A term to add to the batch's mean loss, after each forward pass on it."""
        return None

    def after_backward(self, context: TaskContext) -> None:
        """Once a step's gradients are complete, and before they are clipped."""

    def after_step(self, context: TaskContext) -> None:
        """After the optimizer's step."""

    def finalize_model(self, context: TaskContext) -> None:
        """Make the trained weights those that are saved. It also runs, and is undone, around evaluations on the way."""

    def consolidate(self, context: TaskContext, state: State) -> None:
        """Put in `state` what later tasks need. It must not change the model, and is all that `prepare` runs."""
