"""What a state was continued from. A push compares it with the repository, so that nobody's work is replaced."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from hf_incremental.architecture import unwrapped
from hf_incremental.checkpoint.layout import CONFIG, is_hub_id
from hf_incremental.state import State
from hf_incremental.types import Model

_LATEST = "_incremental_lineage"


def lineage_of(model: Model) -> tuple[str | None, dict[str, Any]]:
    """The id and lineage of the state that the model had last."""
    return getattr(unwrapped(model), _LATEST, None) or (None, _root(model))


def descend(model: Model, state: State | None) -> None:
    """Make a new state the child of the one that the model had last, and the parent of its next."""
    if state and not state.lineage:
        parent, lineage = lineage_of(model)
        ancestors = dict.fromkeys([*lineage["ancestors"], parent])
        state.lineage = lineage | {"ancestors": [one for one in ancestors if one and one != state.id]}
    setattr(unwrapped(model), _LATEST, state and (state.id, state.lineage))


def _root(model: Model) -> dict[str, Any]:
    name = getattr(model.config, "encoder_name", model.config.name_or_path)
    if not is_hub_id(name):
        return {"ancestors": []}
    cached = try_to_load_from_cache(name, CONFIG)
    commit = Path(cached).parent.name if isinstance(cached, str) else None
    return {"base_model": name, "base_commit": commit, "ancestors": []}
