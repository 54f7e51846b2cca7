"""One task of the SSFN head: a pass over the rows, and a solve."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.checkpoint.fingerprint import fingerprint
from hf_incremental.checkpoint.state import State
from hf_incremental.data import DatasetInputs, inference_batches
from hf_incremental.data.digests import LEARNED, DatasetDigest
from hf_incremental.data.labels import in_order, model_labels
from hf_incremental.errors import DataError
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.ssfn.model_learner import SSFNLearner
from hf_incremental.tasks import Examples, task_type
from hf_incremental.trainer.setting import Setting

OVERLAP = 0.25


def open_learner(model: SSFNModel, state: State | None, **changes: Any) -> SSFNLearner:
    stored = (state.statistics, state.ssfn["learner"]) if state else (None, None)
    return SSFNLearner(model, *stored, **changes)


def solved(
    learner: SSFNLearner, state: State | None, digests: dict[str, str] | None = None, order: Sequence[str] = ()
) -> State:
    """Give the learner's model its head, and return `state` as it then is."""
    chosen = learner.solve(order)
    model = learner.model
    ssfn = {"digests": digests or (state and state.ssfn["digests"]), "chosen": chosen, "learner": learner.metadata()}
    tasks = state.tasks if state else []
    labels, settings = model_labels(model), asdict(model.settings)
    kind = task_type(model).flag
    return State("ssfn", kind, labels, settings, tasks, fingerprint(model), ssfn, statistics=learner.tensors())


def feed(
    model: SSFNModel,
    rows: DatasetInputs,
    targets: Sequence[Any],
    take: Callable[[Tensor, list[Any]], None],
    progress: str | None,
) -> None:
    """Hand the features and targets of each of this process's batches to `take`."""
    with fast_inference(model):
        for positions, batch in inference_batches(model, rows, progress=progress, shared=True):
            take(model.features(**batch), [targets[position] for position in positions.tolist()])


def learn_in_closed_form(
    model: SSFNModel, state: State | None, new: Examples, setting: Setting
) -> tuple[State, dict[str, Any]]:
    """The new state, and what the task's record should say. The model changes only if this succeeds."""
    config, kind, rows, targets = setting.config, new.kind, new.rows, new.targets
    assert isinstance(rows, DatasetInputs)
    learner = open_learner(model, state, problem_type=kind.problem_type, **config.ssfn_settings())
    these = DatasetDigest(rows, targets)
    if state and not config.allow_repeat:
        _guard_repeats(these, state)
    with learner.adding_shares() as add, setting.autocast():
        feed(model, rows, targets, add, setting.progress("Learning"))
    digests = (state.ssfn["digests"] if state else {}) | {these.digest: LEARNED}
    record = {"rows": len(rows), "bfloat16": setting.args.bf16, **these.record()}
    return solved(learner, state, digests, rows.label_names or in_order(learner.labels)), record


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
