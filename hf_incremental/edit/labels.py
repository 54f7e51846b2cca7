"""Retire, rename and merge labels."""

from dataclasses import replace

import torch

from hf_incremental.checkpoint.fingerprint import fingerprinted
from hf_incremental.checkpoint.labels import relabelled, renamed, renumbered
from hf_incremental.checkpoint.locate import attach, find_state, learned_labels
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.head import find_head, head_values, set_head, silenced
from hf_incremental.ssfn.strategy import open_learner, solved
from hf_incremental.state import State
from hf_incremental.strategies.alignment.joining import joined_output
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.tasks import task_type
from hf_incremental.types import Model


def retire_label(model: Model, label: str, note: str | None = None) -> None:
    """Remove a label's output and its stored examples. Later labels' ids move down, and later tasks leave it out.

    What its examples taught stays in a fine-tuned encoder's weights, and in an SSFN head's statistics.

    Args:
        model: A single-label classifier, or a model with an SSFN head. It is changed in place, with its state.
        label: The label's name.
        note: A remark for the history.

    Example:
        >>> retire_label(model, "cheque_book")
    """
    state = find_state(model)
    if state and state.former_names().get(label, label) is None:
        return
    # One whose rows have all been corrected or forgotten can still be kept from coming back.
    emptied = state and label not in state.former_names() and any(label in task["labels_added"] for task in state.tasks)
    if not emptied:
        _require_learned(model, state, label)
    if state and label not in state.labels:
        attach(model, state.edited("retire", note, label=label))
        return
    if state and state.method == "ssfn":
        learner = open_learner(model, state)
        learner.retire(label)
        attach(model, fingerprinted(solved(learner, state.edited("retire", note, label=label)), model))
        return
    _require_single_label(model, "retire a label")
    _drop_output(model, state, label, "retire")
    if state:
        rows = state.replay and state.replay.select(
            [at for at, one in enumerate(state.replay["label"][:]) if one != label]
        )
        state = replace(state, replay=rows, ledger=state.ledger.relabelled(lambda one: None if one == label else one))
        attach(model, renumbered(state.edited("retire", note, label=label), model))


def rename_label(model: Model, label: str, name: str, merge: bool = False, note: str | None = None) -> None:
    """Give a label another name. Its id and its scores stay, and later tasks read the old name as the new one.

    Args:
        model: A classifier or tagger. It is changed in place, with its state.
        label: The label's present name.
        name: Its new one.
        merge: Join it with the label that has this name, which then predicts the rows of both. Its own output goes.
        note: A remark for the history.

    Example:
        >>> rename_label(model, "LABEL_0", "negative")
        >>> rename_label(model, "card_stolen", "card_lost", merge=True)
    """
    state = find_state(model)
    _require_learned(model, state, label)
    if merge:
        _merge_labels(model, state, label, name, note)
        return
    if not name.strip() or name in model_labels(model):
        raise IncrementalError(
            f"Cannot rename {label!r} to {name!r}. Choose a name that is neither empty nor in use, or set `merge` to "
            "join two labels."
        )
    if state and state.method == "ssfn":
        learner = open_learner(model, state)
        learner.rename(label, name)
        state = fingerprinted(solved(learner, renamed(state, {label: name})), model)
    else:
        set_head(model, [name if one == label else one for one in model_labels(model)], *head_values(model))
        state = state and renamed(state, {label: name})
    if state:
        attach(model, state.edited("rename", note, label=label, to=name))


def _merge_labels(model: Model, state: State | None, label: str, name: str, note: str | None) -> None:
    _require_learned(model, state, name)
    if label == name:
        raise IncrementalError(f"Cannot merge {label!r} with itself. Name two labels.")
    if state and state.method == "ssfn":
        _require_apart(model, state, label, name)
        learner = open_learner(model, state)
        learner.join(label, name)
        state = fingerprinted(solved(learner, relabelled(state, {label: name})), model)
    else:
        _require_single_label(model, "merge labels")
        if not (state and "means" in state.statistics):
            raise IncrementalError("Merging labels needs their statistics. Run `prepare` on rows of the model first.")
        names, statistics = model_labels(model), LabelStatistics.from_tensors(state.statistics)
        (weight, bias), source, target = head_values(model), names.index(label), names.index(name)
        has_bias = find_head(model).bias is not None
        weight[target], bias[target] = joined_output(statistics, weight, bias, [source, target], has_bias)
        _drop_output(model, state, label, "merge", (weight, bias))
        tensors = state.statistics | statistics.joined(source, target).tensors()
        state = renumbered(replace(relabelled(state, {label: name}), statistics=tensors), model)
    attach(model, state.edited("merge_labels", note, label=label, to=name))


def _drop_output(
    model: Model, state: State | None, label: str, action: str, head: tuple[torch.Tensor, torch.Tensor] | None = None
) -> None:
    names, learned = model_labels(model), set(learned_labels(model, state)) - {label}
    if len(learned) < 2:
        raise IncrementalError(
            f"Cannot {action} {label!r}: a classifier needs at least two labels. Teach another first."
        )
    weight, bias = (values[[name != label for name in names]] for values in head or head_values(model))
    names.remove(label)
    set_head(model, names, *silenced(weight, bias, torch.tensor([name in learned for name in names])))


def _require_learned(model: Model, state: State | None, label: str) -> None:
    if label not in (learned := learned_labels(model, state)):
        raise IncrementalError(
            f"The model has not learned a label {label!r}. Its labels are {quoted(learned) or 'none'}."
        )


def _require_single_label(model: Model, action: str) -> None:
    if not (task := task_type(model)).retires_labels:
        raise IncrementalError(f"Only a single-label classifier or an SSFN head can {action}, not {task.name}.")


def _require_apart(model: Model, state: State, *labels: str) -> None:
    """The sums of two labels are those of their union only if no row has both."""
    task = task_type(model)
    has_both = any(set(labels) <= set(task.labels_of(entry.target)) for entry in state.ledger.targets())
    if not task.retires_labels and (has_both or state.ledger.unlisted or not task.has_labels):
        raise IncrementalError(
            f"A row may have both of {quoted(labels)}, so their sums cannot be added. Give the rows their merged "
            "label, and learn them as corrections."
        )
