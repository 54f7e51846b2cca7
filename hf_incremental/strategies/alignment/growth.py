"""Give the head an output for each of a task's labels, and keep those that have had no examples from winning."""

import torch
from torch import Tensor

from hf_incremental.data.examples import Examples
from hf_incremental.head import grow_head, head_values, set_head, silenced
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext


def earlier_counts(context: TaskContext) -> Tensor:
    """For each output, the earlier examples that still have its label. One learned elsewhere counts at least 1."""
    counts = -_counts(context.withdrawn)
    stored = context.statistics.get("counts", torch.zeros(0))
    counts[: len(stored)] += stored
    return counts.clamp(min=1) * context.is_old


def label_counts(context: TaskContext) -> Tensor:
    """With the task's own."""
    return earlier_counts(context) + _counts(context.new)


def _counts(examples: Examples) -> Tensor:
    ids = {name: index for index, name in enumerate(examples.names)}
    found = [ids[label] for target in examples.targets for label in examples.task_type.labels_of(target)]
    return torch.tensor(found, dtype=torch.long).bincount(minlength=len(ids)).float()


class HeadGrowth(Strategy):
    def __init__(self, problem_type: str | None = None) -> None:
        self._problem_type = problem_type

    def before_task(self, context: TaskContext) -> None:
        grow_head(context.model, context.examples.names, context.is_old.nonzero()[:, 0], context.args.seed)
        context.model.config.problem_type = self._problem_type or context.model.config.problem_type


class LabelCounts(Strategy):
    """For a head that only gradient descent trains."""

    def finalize_model(self, context: TaskContext) -> None:
        head = silenced(*head_values(context.model), label_counts(context) > 0)
        set_head(context.model, context.examples.names, *head)

    def consolidate(self, context: TaskContext, state: State) -> None:
        state.statistics["counts"] = label_counts(context)
