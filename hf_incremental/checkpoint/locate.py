"""Find the state that goes with a model: in memory, in its folder, or at its revision on the Hub."""

import copy
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hf_incremental.architecture import is_ssfn, unwrapped
from hf_incremental.checkpoint.downloads import cached_snapshot
from hf_incremental.checkpoint.fingerprint import ADAPTER, Relation, fingerprinted, names_same_base, relation
from hf_incremental.checkpoint.labels import restore_head, restore_stock_head, with_labels
from hf_incremental.checkpoint.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    STATE_ID,
    WEIGHTS,
    WITHOUT_ROWS,
    current_version,
    holds_adapter,
    is_hub_id,
    read_config,
)
from hf_incremental.checkpoint.lineage import descend
from hf_incremental.checkpoint.notes import note_on
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.checkpoint.sources import open_state, state_folder
from hf_incremental.checkpoint.state_files import check_contents, check_state, read_state
from hf_incremental.checkpoint.wrapping import (
    adapter_record,
    has_adapter,
    name_outputs,
    pin_base,
    record_in_adapter,
    restore_settings,
    unname_base,
)
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import CheckpointError
from hf_incremental.head import trained_outputs
from hf_incremental.state import State
from hf_incremental.tasks import task_type
from hf_incremental.types import Model

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str]

UNFINISHED = "unfinished"
ORIGIN = "_incremental_origin"
"""The attribute in which a loader leaves the folder or Hub revision of an adapter."""
_ATTRIBUTE = "_incremental_state"
_ADVICE = (
    "The model needs its incremental state to go on, which `save_model` writes and `save_pretrained` does not. Restore "
    "the file, name the state's folder with `incremental_state` (for a merged adapter, the adapter's), or set that to "
    "'none' to go on without its rows and history."
)


def attach(model: Model, state: State | None) -> None:
    """Let the state travel with the model object, to `save_model` and to the next trainer."""
    descend(model, state)
    setattr(unwrapped(model), _ATTRIBUTE, state)
    setattr(model.config, STATE_ID, state and state.id)
    record_in_adapter(model)


def attached(model: Model) -> State | None:
    return getattr(unwrapped(model), _ATTRIBUTE, None)


def learned_labels(model: Model, state: State | None) -> list[str]:
    """The outputs that have been trained."""
    if not task_type(model).has_head or (state and not state.labels):
        return []
    if state and state.method == "finetune" and "counts" not in state.statistics:
        return state.labels
    if state and state.method == "finetune":
        return [label for label, count in zip(state.labels, state.statistics["counts"], strict=True) if count]
    return model_labels(model) if is_ssfn(model) else trained_outputs(model)


def find_state(
    model: Model,
    source: Source | None = None,
    token: str | None = None,
    near: Iterable[Source | None] = (),
    rebuild: bool = False,
) -> State | None:
    """The model's state, checked against its weights, or None if it has none.

    `source` is a folder, a Hub id with an optional "@revision", or "none". `near` names folders that an adapter may
    have been loaded from, such as its tokenizer's. With `rebuild`, the weights may have been trained further.
    """
    if source == "none":
        return None
    record, own_id = adapter_record(model), getattr(model.config, STATE_ID, None)
    state_id = record.get(STATE_ID, own_id)
    if source is None:
        if any(str(one).startswith(UNFINISHED) for one in (state_id, own_id)):
            raise CheckpointError(
                "These weights are from the middle of a task, so they have no incremental state. Load the model that "
                "the task started from and pass `resume_from_checkpoint`, or set `incremental_state` to 'none'."
            )
        # An adapter that was loaded onto a model with a state brings its own.
        if hasattr(unwrapped(model), _ATTRIBUTE) and state_id == own_id:
            state = attached(model)
            return state and _checked(_refitted(state, model) if rebuild else state, model, "in memory")
        if record and state_id is None:
            return None
        source = _origin(model, state_id, near, is_adapter=bool(record))
        if state_id is None and not (source and any(state_folder(Path(source)).glob("*"))):
            if source and task_type(model).has_labels and not is_ssfn(model):
                restore_stock_head(model)
            return None
    place, fetch, beside = open_state(os.fspath(source), state_id, token, _ADVICE)
    state = read_state(fetch, place)
    if is_adapters := ADAPTER in state.layers:
        name_outputs(model, state.labels)
    restore_settings(model.config, record)
    if rebuild:
        state = _refitted(state, model)
    is_labelled = state.method == "finetune" and task_type(model).has_labels
    with reported(f"The head in {source} cannot be read"):
        names = is_labelled and restore_head(model, state, lambda: beside(ADAPTER_WEIGHTS if is_adapters else WEIGHTS))
    state = _checked(state, model, f"in {place}")
    check_contents(state, model, place)
    if names:
        descend(model, state)
        state = with_labels(model, state, names)
    descend(model, state)
    if (
        has_adapter(model)
        and not record
        and is_hub_id(source)
        and (snapshot := cached_snapshot(str(source), CONFIG, own_id))
    ):
        pin_base(model, snapshot.name)
    if state.replay is None and str(state_id).endswith(WITHOUT_ROWS):
        logger.warning(f"{source} was published without its replay rows, so the next task cannot replay them.")
    return state


def _checked(state: State, model: Model, source: str) -> State:
    if check_state(state, model, source) is not Relation.MERGED:
        return state
    if has_adapter(model) and names_same_base(model, state) and unname_base(model):
        logger.warning(
            "This adapter's base model was merged in memory, and no folder holds it. Save that model with "
            "`save_pretrained` before you add an adapter, and name it as `base_model` when you load the adapter."
        )
    # The weights that it was measured on are gone, though a new adapter's may have their names.
    merged = copy.copy(state)
    merged.importance = {}
    return merged


def _refitted(state: State, model: Model) -> State:
    """Without all that describes the earlier weights. The next task computes it anew from the examples at hand."""
    if relation(model, state) is not Relation.OTHER:
        return state
    if state.method == "ssfn":
        raise CheckpointError("An SSFN head stores no rows to rebuild its statistics from. Teach a new head all rows.")
    descend(model, state)
    counts = {name: values for name, values in state.statistics.items() if name == "counts"}
    return fingerprinted(replace(state, statistics=counts, importance={}).edited("rebuild", None), model)


def _origin(model: Model, state_id: str | None, near: Iterable[Source | None], is_adapter: bool) -> Source:
    if is_adapter:
        if found := _adapter_origin(model, state_id, near):
            return found
        raise CheckpointError(
            "This adapter has an incremental state, but PEFT does not record where an adapter was loaded from. Name "
            "its folder or Hub id with `incremental_state`, or set that to 'none' to go on without the state."
        )
    own = model.config.name_or_path
    if not state_id or _holds(own, state_id):
        return own
    # A model that an adapter was merged into has that adapter's state id.
    adapters = [folder for folder in near if folder and holds_adapter(current_version(Path(folder)))]
    return _adapter_origin(model, state_id, adapters) or own


def _holds(folder: Source, state_id: str | None) -> bool:
    is_named = read_config(current_version(Path(folder))).get(STATE_ID) == state_id
    return is_named and state_folder(Path(folder)).exists()


def _adapter_origin(model: Model, state_id: str | None, near: Iterable[Source | None]) -> Source | None:
    """PEFT keeps no trace of where an adapter came from, so it is looked for by its state id."""
    if origin := getattr(unwrapped(model), ORIGIN, None):
        return origin
    for folder in filter(None, [*near, note_on(state_id).get("folder")]):
        if _holds(folder, state_id):
            return folder
    if snapshot := cached_snapshot("*", ADAPTER_CONFIG, state_id):
        return f"{snapshot.parents[1].name.removeprefix('models--').replace('--', '/')}@{snapshot.name}"
    return None
