"""Keep a head and its state together when labels are renumbered or renamed."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

from hf_incremental.architecture import unwrapped
from hf_incremental.checkpoint.fingerprint import fingerprinted, matches
from hf_incremental.checkpoint.layout import CONFIG, WEIGHTS, as_object, read_json
from hf_incremental.data.labels import is_placeholder, model_labels
from hf_incremental.head import (
    find_head,
    fresh_outputs,
    head_is_trained,
    head_module_name,
    head_names,
    head_values,
    note_renumbering,
    note_untrained,
    set_head,
)
from hf_incremental.state import State
from hf_incremental.tasks import task_type_named
from hf_incremental.types import Model

_PER_LABEL = ("counts", "means", "directions", "recalled")
Head = tuple[Tensor, Tensor]


def renumbered(state: State, model: Model) -> State:
    """For a model whose head now has the state's labels in another order, or has gained or lost some."""
    names, ids = model_labels(model), {label: index for index, label in enumerate(state.labels)}

    def taken(values: Tensor) -> Tensor:
        padded = torch.cat([values, values.new_zeros(len(ids) + 1 - len(values), *values.shape[1:])])
        return padded[[ids.get(name, -1) for name in names]]

    earlier = {"counts": torch.ones(len(ids))} | state.statistics
    statistics = earlier | {key: taken(earlier[key]) for key in _PER_LABEL if key in earlier}
    if "residual" in statistics:
        statistics["residual"] = earlier["residual"] * (statistics["counts"].sum() / earlier["counts"].sum())
    head = {name: taken(state.importance[name]) for name in head_names(model) if name in state.importance}
    return fingerprinted(replace(state, labels=names, statistics=statistics, importance=state.importance | head), model)


def renamed(state: State, names: Mapping[str, str]) -> State:
    def each(labels: Any) -> list[Any]:
        return [each(one) if isinstance(one, list) else names.get(one, one) for one in labels]

    tasks = copy.deepcopy(state.tasks)
    for task in tasks:
        task["labels_added"] = each(task["labels_added"])
        for entry in task.get("retention", {}).get("worst_labels", ()):
            entry["label"], confused = each([entry["label"]])[0], entry["confused_with"]
            entry["confused_with"] = dict(zip(each(confused), confused.values(), strict=True))
        for key in task.keys() & {"by_label", "labels_left"}:
            task[key] = dict(zip(each(task[key]), task[key].values(), strict=True))
    return replace(relabelled(state, names), labels=each(state.labels), tasks=tasks)


def relabelled(state: State, names: Mapping[str, str]) -> State:
    """With these names for the labels of its stored examples and its ledger."""
    target = partial(task_type_named(state.task).renamed, names=names)
    rows = state.replay and state.replay.remove_columns("label").add_column(
        "label", list(map(target, state.replay["label"][:]))
    )
    return replace(state, replay=rows, ledger=state.ledger.relabelled(target))


def restore_head(model: Model, state: State, weights: Callable[[], Path]) -> list[str] | None:
    """If the model was loaded with the user's own `num_labels` or `id2label`, give it back the head of its state,
    and return the labels that the user asked for."""
    wanted, present, count = model_labels(model), head_values(model), len(state.labels)
    if wanted == state.labels or (wanted[:count] == state.labels and matches(model, state)):
        return None
    is_fresh = len(wanted) != count and (find_head(model).bias is None or not head_is_trained(model))
    head = _read_head(model, weights()) if is_fresh else present
    if head is None or head[0].shape != (count, present[0].shape[1]):
        return None
    set_head(model, state.labels, *head)
    if matches(model, state):
        return wanted
    set_head(model, wanted, *present)
    return None


def with_labels(model: Model, state: State, wanted: list[str]) -> State:
    """Renumber the model's outputs, matched by name, and return the state to go with them."""
    return renumbered(renamed(state, _arrange(model, state.labels, wanted, head_values(model))), model)


def restore_stock_head(model: Model) -> None:
    """Renumber a model without a state, if the user's `id2label` lists all the labels that it was saved with."""
    with suppress(OSError, SafetensorError):
        path, wanted = model.config.name_or_path, model_labels(model)
        saved = as_object(read_json(Path(cached_file(path, CONFIG, local_files_only=True) or "")).get("id2label"))
        old = [str(saved.get(str(index))) for index in range(len(saved))]
        if not old or old == wanted or any(map(is_placeholder, old)) or not set(old) <= set(wanted):
            return
        weights, own = Path(cached_file(path, WEIGHTS, local_files_only=True)), head_module_name(model)
        head, present = _read_head(model, weights), head_values(model)[0]
        with safe_open(weights, "pt") as file:
            tensors = [item for item in unwrapped(model).state_dict().items() if not item[0].startswith(own)]
            last = [(file.get_tensor(name), value) for name, value in tensors if name in file.keys()][-4:]  # noqa: SIM118
        # A model that has been trained since it was loaded keeps its head.
        if head and last and all(torch.equal(stored.to(value), value) for stored, value in last):
            is_fresh = find_head(model).bias is None or not head_is_trained(model)
            if (is_fresh and len(old) != len(wanted)) or (len(old) == len(wanted) and torch.equal(present, head[0])):
                _arrange(model, old, wanted, head)


def _arrange(model: Model, old: Sequence[str], wanted: Sequence[str], head: Head) -> dict[str, str]:
    """Put the `old` outputs at the ids that the user gave them, and those left out last. Where one side has no name,
    outputs are matched by id. Returns the names that unnamed outputs get."""
    pairs = [(label, name) for label, name in zip(old, wanted, strict=False) if label not in wanted and name not in old]
    kept = {name: label for label, name in pairs if is_placeholder(name)}
    given = {label: name for label, name in pairs if is_placeholder(label) and name not in kept}
    old, names = [given.get(label, label) for label in old], [kept.get(name, name) for name in wanted]
    names += [label for label in old if label not in names]
    weight, bias = fresh_outputs(*head, len(names))
    ids = [names.index(label) for label in old]
    weight[ids], bias[ids] = head
    set_head(model, names, weight, bias)
    note_untrained(model, [name for name in names if name not in old])
    note_renumbering(model, {name: label for label, name in pairs if name not in kept and label not in given})
    return given


def _read_head(model: Model, weights: Path) -> Head | None:
    with safe_open(weights, "pt") as file:
        keys = {key.removeprefix("base_model.model."): key for key in file.keys()}  # noqa: SIM118
        weight, bias = (keys.get(f"{head_module_name(model)}.{part}") for part in ("weight", "bias"))
        if weight is None:
            return None
        values = file.get_tensor(weight).float()
        return values, file.get_tensor(bias).float() if bias else torch.zeros(len(values))
