"""One task of the SSFN head: a pass over the examples, and a solve."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from hf_incremental.config import SSFN_SETTINGS
from hf_incremental.data import Batch, Inference
from hf_incremental.data.changes import copies_of
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import in_order, model_labels
from hf_incremental.ledger import Entry
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.ssfn.model_learner import SSFNLearner
from hf_incremental.ssfn.precision import bfloat16_pays, in_bfloat16
from hf_incremental.ssfn.settings import MULTI_LABEL, check_label_count
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext

# The features of so many rows to remove are in memory at once.
_REMOVED_ROWS = 8192


class ClosedFormUpdate(Strategy):
    def __init__(self, problem_type: str | None) -> None:
        self._problem_type = problem_type
        self.settings = (*SSFN_SETTINGS, "auto_bf16", *["fully_tagged"] * (problem_type == MULTI_LABEL))

    def before_task(self, context: TaskContext) -> None:
        state, config, context.needs_training = context.previous, context.config, False
        context.model.choose_pair_features(context.examples.inputs)
        self._learner = open_learner(context.model, state, problem_type=self._problem_type, **config.ssfn_settings())
        check_label_count(len(context.examples.names))
        args, inference = context.args, context.inference
        is_reduced = args.bf16 or (config.auto_bf16 and not args.fp16 and bfloat16_pays(inference, context.examples))
        # Whatever a launcher has told Accelerate, since rows must leave the sums in the precision that is recorded.
        inference, context.record["bfloat16"] = (
            inference if args.fp16 else in_bfloat16(inference, is_reduced),
            is_reduced,
        )
        tagged = self._learner.tagged_for(context.tagged_labels, [context.examples.digest.digest])
        with tagged, self._learner.adding_shares() as add:
            feed(inference, context.examples, add, "Computing features")
        # The paper's update keeps no sums, so there a correction is only one more row.
        if state and context.changes and context.model.settings.update == "exact":
            subtract(self._learner, context.inference, context.examples, context.changes.withdrawn, state)

    def finalize_model(self, context: TaskContext) -> None:
        self._chosen = self._learner.solve(context.examples.inputs.label_names or in_order(self._learner.labels))

    def consolidate(self, context: TaskContext, state: State) -> None:
        _describe(self._learner, state, self._chosen)


def open_learner(model: SSFNModel, state: State | None, **changes: Any) -> SSFNLearner:
    stored = (state.statistics, state.ssfn["learner"]) if state else (None, None)
    learner = SSFNLearner(model, *stored, **changes)
    if state and "groups" not in state.ssfn["learner"]:
        # Format 1 does not say what each task was tagged for.
        with learner.tagged_for(state.labels, [task["digest"] for task in state.tasks], so_far=True):
            pass
    return learner


def solved(learner: SSFNLearner, state: State) -> State:
    """Give the learner's model its head, and return `state` as it then is."""
    return _describe(learner, replace(state), learner.solve())


def feed(
    inference: Inference, examples: Examples, take: Callable[[Tensor, Sequence[Any]], None], description: str | None
) -> None:
    """Hand the features and targets of each of this process's batches to `take`."""

    def run(positions: Tensor, batch: Batch) -> None:
        take(inference.model.features(**batch), [examples.targets[position] for position in positions.tolist()])

    inference.each_batch(examples.inputs, run, description)


def subtract(
    learner: SSFNLearner,
    inference: Inference,
    examples: Examples,
    entries: Sequence[Entry],
    state: State,
    description: str | None = "Removing rows",
) -> None:
    """In the precision of the tasks that they came in, so that the same numbers leave the sums as entered."""
    model, reduced = learner.model, {task["digest"]: task["bfloat16"] for task in state.tasks}
    for is_reduced in (False, True):
        run = in_bfloat16(inference, is_reduced)
        chosen = [entry for entry in entries if reduced.get(entry.task, False) == is_reduced]
        for start in range(0, len(chosen), _REMOVED_ROWS):
            some = chosen[start : start + _REMOVED_ROWS]
            part, tasks = copies_of(examples, some), [entry.task for entry in some for _ in range(entry.copies)]
            features = run.map(part.inputs, lambda batch: model.features(**batch).cpu(), description)
            with run.autocast():
                learner.remove(torch.stack(features), part.targets, tasks)


def _describe(learner: SSFNLearner, state: State, chosen: dict[str, Any]) -> State:
    state.method, state.labels, state.settings = "ssfn", model_labels(learner.model), asdict(learner.model.settings)
    state.ssfn = {"chosen": chosen, "learner": learner.metadata()}
    state.statistics = learner.tensors()
    return state
