"""Find the state that goes with a model: in memory, in its folder, or at its revision on the Hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from transformers.utils.hub import cached_file, resolve_revision

from hf_incremental.checkpoint.publish import CONFIG, current_version, read_config
from hf_incremental.checkpoint.state import FOLDER, MANIFEST, State, parse_manifest
from hf_incremental.errors import CheckpointError
from hf_incremental.heads.linear import trained_outputs
from hf_incremental.rows.labels import model_labels

MARK = "incremental_state_id"
"""The entry of config.json that keeps a lost state from passing for a model that never had one."""
UNFINISHED = "unfinished"
_ATTRIBUTE = "_incremental_state"


def attach(model: Any, state: State | None) -> None:
    """Let the state travel with the model object, to `save_model` and to the next trainer."""
    setattr(model, _ATTRIBUTE, state)
    setattr(model.config, MARK, state and state.id)


def attached(model: Any) -> State | None:
    return getattr(model, _ATTRIBUTE, None)


def learned_labels(model: Any, state: State | None) -> list[str]:
    """The outputs that have been trained."""
    if state and not state.labels:
        return []
    if state and state.method == "finetune" and "counts" not in state.statistics:
        return state.labels
    if state and state.method == "finetune":
        return [label for label, count in zip(state.labels, state.statistics["counts"], strict=True) if count]
    return model_labels(model) if model.config.model_type == "ssfn" else trained_outputs(model)


def find_state(model: Any, source: str | os.PathLike[str] | None = None) -> State | None:
    """The model's state, checked against its weights, or None if it has none.

    `source` is a folder, a Hub id with an optional "@revision", or "none".
    """
    if source == "none":
        return None
    mark = getattr(model.config, MARK, None)
    if source is None and str(mark).startswith(UNFINISHED):
        raise CheckpointError(
            "These weights are from the middle of a task, so they have no incremental state. Load the model that the "
            "task started from and pass `resume_from_checkpoint`, or set `incremental_state` to 'none'."
        )
    if source is None and hasattr(model, _ATTRIBUTE):
        if state := attached(model):
            state.check(model, "in memory")
        return state
    name = os.fspath(source) if source is not None else model.config.name_or_path
    if source is None and mark is None and not (name and any(_state_folder(Path(name)).glob("*"))):
        return None
    place, fetch = _local(Path(name)) if Path(name).exists() else _on_hub(name, mark)
    state = State.read(_reporting(fetch, place), place)
    state.check(model, f"in {place}")
    return state


def read_manifest(name: str) -> dict[str, Any]:
    """The checked manifest of a folder, or of a Hub id with an optional "@revision". No other file is read."""
    place, fetch = _local(Path(name)) if Path(name).exists() else _on_hub(name, None)
    return parse_manifest(_reporting(fetch, place)(MANIFEST), f"{place}/{MANIFEST}")


def _state_folder(folder: Path) -> Path:
    return folder if (folder / MANIFEST).exists() and folder.name == FOLDER else current_version(folder) / FOLDER


def _local(folder: Path) -> tuple[str, Callable[[str], bytes]]:
    state_folder = _state_folder(folder)
    return str(state_folder), lambda name: (state_folder / name).read_bytes()


def _on_hub(name: str, mark: str | None) -> tuple[str, Callable[[str], bytes]]:
    repository, _, revision = name.partition("@")
    commit = resolve_revision(repository, revision or _cached_commit(repository, mark))

    def fetch(file: str) -> bytes:
        return Path(cached_file(repository, f"{FOLDER}/{file}", revision=commit)).read_bytes()

    return f"{name}/{FOLDER}", fetch


def _cached_commit(repository: str, mark: str | None) -> str | None:
    """A model does not remember its revision, but loading it left that revision's configuration in the cache."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    found = [
        config for config in snapshots.glob(f"*/{CONFIG}") if mark and read_config(config.parent).get(MARK) == mark
    ]
    return max(found, key=lambda config: config.lstat().st_mtime).parent.name if found else None


def _reporting(fetch: Callable[[str], bytes], place: str) -> Callable[[str], bytes]:
    def checked(name: str) -> bytes:
        try:
            return fetch(name)
        except OSError as error:
            raise CheckpointError(
                f"{place}/{name} cannot be read: {error}\nThe model needs its incremental state to go on, which "
                "`save_model` writes and `save_pretrained` does not. Restore the "
                "file, name the state's folder with `incremental_state`, or set that to 'none' to go on without it."
            ) from None

    return checked
