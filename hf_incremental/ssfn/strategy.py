"""One task of the SSFN head: a pass over the examples, and a solve."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from hf_incremental.config import SSFN_SETTINGS
from hf_incremental.data import Batch, Inference
from hf_incremental.data.digests import LEARNED, OVERLAP, DatasetDigest
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import in_order, model_labels
from hf_incremental.errors import DataError
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.ssfn.model_learner import SSFNLearner
from hf_incremental.ssfn.settings import check_label_count
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext


class ClosedFormUpdate(Strategy):
    settings = (*SSFN_SETTINGS, "allow_repeat")

    def __init__(self, problem_type: str | None) -> None:
        self._problem_type = problem_type

    def before_task(self, context: TaskContext) -> None:
        state, config, context.needs_training = context.previous, context.config, False
        self._learner = open_learner(context.model, state, problem_type=self._problem_type, **config.ssfn_settings())
        check_label_count(len(context.examples.names))
        if state and not config.allow_repeat:
            _guard_repeats(context.examples.digest, state)
        with self._learner.adding_shares() as add:
            feed(context.inference, context.examples, add, "Computing features")

    def finalize_model(self, context: TaskContext) -> None:
        self._chosen = self._learner.solve(context.examples.inputs.label_names or in_order(self._learner.labels))

    def consolidate(self, context: TaskContext, state: State) -> None:
        digest, earlier = context.examples.digest, context.previous.ssfn["digests"] if context.previous else {}
        _describe(self._learner, state, earlier | {digest.digest: LEARNED}, self._chosen)
        context.record |= {"bfloat16": context.args.bf16, **digest.record()}


def open_learner(model: SSFNModel, state: State | None, **changes: Any) -> SSFNLearner:
    stored = (state.statistics, state.ssfn["learner"]) if state else (None, None)
    return SSFNLearner(model, *stored, **changes)


def solved(learner: SSFNLearner, state: State, digests: dict[str, str] | None = None) -> State:
    """Give the learner's model its head, and return `state` as it then is."""
    return _describe(learner, replace(state), digests or state.ssfn["digests"], learner.solve())


def feed(
    inference: Inference, examples: Examples, take: Callable[[Tensor, Sequence[Any]], None], description: str | None
) -> None:
    """Hand the features and targets of each of this process's batches to `take`."""

    def run(positions: Tensor, batch: Batch) -> None:
        take(inference.model.features(**batch), [examples.targets[position] for position in positions.tolist()])

    inference.each_batch(examples.inputs, run, description)


def _describe(learner: SSFNLearner, state: State, digests: dict[str, str], chosen: dict[str, Any]) -> State:
    state.method, state.labels, state.settings = "ssfn", model_labels(learner.model), asdict(learner.model.settings)
    state.ssfn = {"digests": digests, "chosen": chosen, "learner": learner.metadata()}
    state.statistics = learner.tensors()
    return state


def _guard_repeats(these: DatasetDigest, state: State) -> None:
    status = state.ssfn["digests"]
    if status.get(these.digest) == LEARNED:
        raise DataError(
            "The model has already learned exactly these rows, and they would now count twice. Nothing was changed. "
            "If you do mean that, set `allow_repeat`."
        )
    for number, task in enumerate(state.tasks, 1):
        # Only a warning, since real data repeats its commonest rows.
        if these.digest not in status and status[task["digest"]] == LEARNED and these.share_of(task) >= OVERLAP:
            logging.getLogger(__name__).warning(
                f"About {these.share_of(task):.0%} of the rows of task {number} are in this task too, and will count "
                "twice. To undo that, forget those rows once."
            )
