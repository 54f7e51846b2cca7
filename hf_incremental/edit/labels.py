"""Retire and rename labels."""

import copy
from dataclasses import replace
from typing import Any

import torch

from hf_incremental.checkpoint.fingerprint import fingerprint
from hf_incremental.checkpoint.locate import attach, find_state, learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.head import head_names, head_values, set_head, silenced
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.tasks import task_type
from hf_incremental.trainer.closed_form import open_learner, solved
from hf_incremental.trainer.stateless import extras_of


def retire_label(model: Any, label: str) -> None:
    """Remove a label's output and its stored rows. Later labels' ids move down by one.

    What its rows taught stays in a fine-tuned encoder's weights, and in an SSFN head's statistics.
    """
    state = _state_with(model, label)
    if state and state.method == "ssfn":
        learner = open_learner(model, state)
        learner.retire(label)
        attach(model, solved(learner, state))
        return
    if (kind := task_type(model)).flag != "classification":
        raise IncrementalError(f"Only a single-label classifier or an SSFN head can retire a label, not {kind.flag}.")
    names, learned = model_labels(model), set(learned_labels(model, state)) - {label}
    if len(learned) < 2:
        raise IncrementalError(f"Cannot retire {label!r}: a classifier needs at least two labels. Teach another first.")
    kept = torch.tensor([name != label for name in names])
    names.remove(label)
    weight, bias = (values[kept] for values in head_values(model))
    set_head(model, names, *silenced(weight, bias, torch.tensor([name in learned for name in names])))
    if state:
        statistics = state.statistics and (
            LabelStatistics.from_tensors(state.statistics).grown(len(kept)).only(kept).tensors()
            | extras_of(state.statistics, kept)
        )
        rows = state.replay and state.replay.select(
            [i for i, name in enumerate(state.replay["label"]) if name != label]
        )
        head = {
            name: values[kept[: len(values)]] for name, values in state.importance.items() if name in head_names(model)
        }
        smaller = replace(
            state,
            labels=names,
            fingerprint=fingerprint(model),
            importance=state.importance | head,
            statistics=statistics,
            replay=rows,
        )
        attach(model, smaller)


def rename_label(model: Any, label: str, name: str) -> None:
    """Give a label another name. Its id and its scores stay."""
    state = _state_with(model, label)
    if not name.strip() or name in model_labels(model):
        raise IncrementalError(f"Cannot rename {label!r} to {name!r}. Choose a name that is neither empty nor in use.")

    def renamed(labels: Any) -> list[Any]:
        return [renamed(one) if isinstance(one, list) else name if one == label else one for one in labels]

    tasks = copy.deepcopy(state.tasks) if state else []
    for task in tasks:
        task["labels_added"] = renamed(task["labels_added"])
        for entry in task.get("retention", {}).get("worst_labels", ()):
            entry["label"] = renamed([entry["label"]])[0]
            entry["confused_with"] = dict(
                zip(renamed(entry["confused_with"]), entry["confused_with"].values(), strict=True)
            )
    if state and state.method == "ssfn":
        learner = open_learner(model, state)
        learner.rename(label, name)
        attach(model, solved(learner, replace(state, tasks=tasks)))
        return
    set_head(model, renamed(model_labels(model)), *head_values(model))
    if state:
        rows = state.replay and state.replay.remove_columns("label").add_column("label", renamed(state.replay["label"]))
        attach(model, replace(state, labels=renamed(state.labels), tasks=tasks, replay=rows))


def _state_with(model: Any, label: str) -> State | None:
    state = find_state(model)
    if label not in (learned := [] if task_type(model).is_language else learned_labels(model, state)):
        raise IncrementalError(
            f"The model has not learned a label {label!r}. Its labels are {quoted(learned) or 'none'}."
        )
    return state
