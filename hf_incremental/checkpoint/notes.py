"""Where this user has saved adapters, noted in the Hugging Face cache.

An adapter that PEFT has loaded does not say which folder it came from, and nothing inside a folder can prove that its
local base model was this user's own choice.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from hf_incremental.checkpoint.layout import ADAPTER_CONFIG, STATE_ID, read_config, read_json


def note_adapter(folder: Path) -> None:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    state_id = read_config(folder).get(STATE_ID)
    # The same task on a copy of a base model gives the same id.
    path, bases = _path(state_id), list(dict.fromkeys([*noted_bases(state_id), base]))
    # Without a note, loading asks for the folder or the base by name.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"folder": str(folder.resolve()), "bases": bases}), encoding="utf-8")


def note_on(state_id: str | None) -> dict[str, Any]:
    """The latest `folder` of the adapter with this state id, if it was saved here."""
    return read_json(_path(state_id)) if state_id else {}


def noted_bases(state_id: str | None) -> list[str]:
    note = note_on(state_id)
    # Release 0.1.0 noted one.
    return list(note.get("bases") or filter(None, [note.get("base")]))


def _path(state_id: str | None) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "hf_incremental", hashlib.sha256(str(state_id).encode()).hexdigest()[:16])
