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
    path = _path(read_config(folder).get(STATE_ID))
    # Without a note, loading asks for the folder or the base by name.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"folder": str(folder.resolve()), "base": base}), encoding="utf-8")


def note_on(state_id: str | None) -> dict[str, Any]:
    """The `folder` and `base` of the adapter with this state id, if it was saved here."""
    return read_json(_path(state_id)) if state_id else {}


def _path(state_id: str | None) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "hf_incremental", hashlib.sha256(str(state_id).encode()).hexdigest()[:16])
