"""One task of the SSFN head: a pass over the rows, and a solve."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from hf_incremental.checkpoint.fingerprint import fingerprint
from hf_incremental.checkpoint.state import State
from hf_incremental.errors import DataError
from hf_incremental.rows import DatasetRows, sweep
from hf_incremental.rows.labels import model_labels
from hf_incremental.rows.padding import identity, split
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.ssfn.model_learner import SSFNLearner
from hf_incremental.tasks import task_type
from hf_incremental.trainer.setting import Setting

LEARNED, REMOVED = "learned", "removed"


def open_learner(model: SSFNModel, state: State | None, **changes: Any) -> SSFNLearner:
    stored = (state.statistics, state.ssfn["learner"]) if state else (None, None)
    return SSFNLearner(model, *stored, **changes)


def solved(learner: SSFNLearner, state: State | None, order: Sequence[str] = (), **notes: Any) -> State:
    """Give the learner's model its head, and return `state` as it then is, with `notes` in its `ssfn` entry."""
    chosen = learner.solve(order)
    model = learner.model
    ssfn = (state.ssfn if state else {}) | notes | {"chosen": chosen, "learner": learner.metadata()}
    tasks = state.tasks if state else []
    labels, settings = model_labels(model), asdict(model.settings)
    return State("ssfn", labels, settings, tasks, fingerprint(model), ssfn, statistics=learner.tensors())


def feed(
    model: SSFNModel,
    rows: DatasetRows,
    take: Callable[[Tensor, list[Any]], None],
    autocast: Callable[[], Any],
    progress: str | None,
) -> str:
    """Hand each batch's features and targets to `take`, and return a digest of the rows that ignores their order."""
    targets = task_type(model, rows).targets(rows, model_labels(model))
    total = 0
    # One context for all batches, so that the weights are cast once.
    with autocast():
        for positions, batch in sweep(model, rows, progress=progress):
            chosen = [targets[position] for position in positions.tolist()]
            take(model.features(**batch), chosen)
            for row, target in zip(split({key: value.cpu() for key, value in batch.items()}), chosen, strict=True):
                total += int.from_bytes(hashlib.sha256(identity(row) + json.dumps(target).encode()).digest())
    return f"{total % 2**96:024x}"


def learn_in_closed_form(
    model: SSFNModel, state: State | None, rows: DatasetRows, setting: Setting
) -> tuple[State, dict[str, Any]]:
    """The new state, and what the task's record should say. The model changes only if this succeeds."""
    config, digests = setting.config, state.ssfn["digests"] if state else {}
    learner = open_learner(model, state, problem_type=task_type(model, rows).problem_type, **config.ssfn_settings())
    digest = feed(model, rows, learner.add, setting.autocast, setting.progress("Learning"))
    if digests.get(digest) == LEARNED and not config.allow_repeat:
        raise DataError(
            "The model has already learned exactly these rows, and they would now count twice. Nothing was changed. "
            "If you do mean that, set `allow_repeat`."
        )
    notes = {"digests": digests | {digest: LEARNED}, "bfloat16": setting.args.bf16}
    return solved(learner, state, rows.label_names, **notes), {"rows": len(rows), "digest": digest}
