"""The names of a checkpoint's files, and the configuration that says which state goes with them."""

import filecmp
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
FOLDER = "incremental"
MANIFEST = "manifest.json"
REPLAY = "replay.parquet"
IMPORTANCE = "importance.safetensors"
STATISTICS = "statistics.safetensors"
LEDGER = "ledger.parquet"
STATE_FILES = (MANIFEST, REPLAY, IMPORTANCE, STATISTICS, LEDGER)
POINTER = "transformers_weights"
HIDDEN = ".incremental"
"""The start of the name of everything that saving leaves in a folder besides the checkpoint."""
STAGE, COMPLETE = f"{HIDDEN}-saving-", "complete"
"""The start of the name of the folder that a save writes to first, and the file that marks an adapter's as whole."""
STATE_ID = "incremental_state_id"
"""The entry of the configuration that keeps a lost state from passing for a model that never had one."""
WITHOUT_ROWS = " without rows"
"""Ends the state id of an upload that left the replay rows out. One repository may hold a state both ways."""
RECORD = "hf_incremental"
"""An adapter has no config.json, so its state id and labels go under this key of `auto_mapping`: the one free-form
field that PEFT loads and saves again without a warning."""


def read_json(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        return as_object(json.loads(path.read_bytes())) if path.is_file() else {}
    except OSError, ValueError, RecursionError:
        return {}


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def record_in(auto_mapping: Any) -> dict[str, Any]:
    return as_object(as_object(auto_mapping).get(RECORD))


def read_config(folder: Path) -> dict[str, Any]:
    """A model's config.json, or the entries of one that an adapter has recorded."""
    if holds_adapter(folder):
        return record_in(read_json(folder / ADAPTER_CONFIG).get("auto_mapping"))
    return read_json(folder / CONFIG)


def current_version(folder: Path) -> Path:
    """Where a folder's checkpoint is: in the folder itself, unless a save was cut short after its commit."""
    for stage in sorted(path.parent for path in folder.glob(f"{STAGE}*/{COMPLETE}")):
        with suppress(OSError):
            if filecmp.cmp(stage / ADAPTER_WEIGHTS, folder / ADAPTER_WEIGHTS, shallow=False):
                return stage
    name = Path(str(read_json(folder / CONFIG).get(POINTER, ""))).parent.name
    return folder / name if name.startswith(STAGE) else folder


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not Path(name).exists()
