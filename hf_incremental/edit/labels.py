"""Retire and rename labels."""

from dataclasses import replace

import torch

from hf_incremental.checkpoint.fingerprint import fingerprinted
from hf_incremental.checkpoint.labels import renamed, renumbered
from hf_incremental.checkpoint.locate import attach, find_state, learned_labels
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.head import head_values, set_head, silenced
from hf_incremental.ssfn.strategy import open_learner, solved
from hf_incremental.state import State
from hf_incremental.tasks import task_type
from hf_incremental.types import Model


def retire_label(model: Model, label: str) -> None:
    """Remove a label's output and its stored examples. Later labels' ids move down by one.

    What its examples taught stays in a fine-tuned encoder's weights, and in an SSFN head's statistics.

    Args:
        model: A single-label classifier, or a model with an SSFN head. It is changed in place, with its state.
        label: The label's name.

    Example:
        >>> retire_label(model, "cheque_book")
    """
    state = _state_with(model, label)
    if state and state.method == "ssfn":
        learner = open_learner(model, state)
        learner.retire(label)
        attach(model, fingerprinted(solved(learner, state), model))
        return
    if not (task := task_type(model)).retires_labels:
        raise IncrementalError(f"Only a single-label classifier or an SSFN head can retire a label, not {task.name}.")
    names, learned = model_labels(model), set(learned_labels(model, state)) - {label}
    if len(learned) < 2:
        raise IncrementalError(f"Cannot retire {label!r}: a classifier needs at least two labels. Teach another first.")
    weight, bias = (values[[name != label for name in names]] for values in head_values(model))
    names.remove(label)
    set_head(model, names, *silenced(weight, bias, torch.tensor([name in learned for name in names])))
    if state:
        rows = state.replay and state.replay.select(
            [at for at, one in enumerate(state.replay["label"]) if one != label]
        )
        attach(model, renumbered(replace(state, replay=rows), model))


def rename_label(model: Model, label: str, name: str) -> None:
    """Give a label another name. Its id and its scores stay.

    Args:
        model: Model classifier or tagger. It is changed in place, with its state.
        label: The label's present name.
        name: Its new one.

    Example:
        >>> rename_label(model, "LABEL_0", "negative")
    """
    state = _state_with(model, label)
    if not name.strip() or name in model_labels(model):
        raise IncrementalError(f"Cannot rename {label!r} to {name!r}. Choose a name that is neither empty nor in use.")
    if state and state.method == "ssfn":
        learner = open_learner(model, state)
        learner.rename(label, name)
        attach(model, fingerprinted(solved(learner, renamed(state, {label: name})), model))
        return
    set_head(model, [name if one == label else one for one in model_labels(model)], *head_values(model))
    if state:
        attach(model, renamed(state, {label: name}))


def _state_with(model: Model, label: str) -> State | None:
    state = find_state(model)
    if label not in (learned := learned_labels(model, state)):
        raise IncrementalError(
            f"The model has not learned a label {label!r}. Its labels are {quoted(learned) or 'none'}."
        )
    return state
