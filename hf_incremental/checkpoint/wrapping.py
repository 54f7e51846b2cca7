"""What differs when a model in memory has a PEFT adapter. Nothing here imports PEFT."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedConfig

from hf_incremental.architecture import unwrapped
from hf_incremental.backend.distributed import gathered
from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.sharding import reshard, whole
from hf_incremental.checkpoint.base_weights import add_to_file, changed_weights
from hf_incremental.checkpoint.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    RECORD,
    STATE_ID,
    is_hub_id,
    read_json,
    record_in,
)
from hf_incremental.data.labels import is_placeholder, model_labels
from hf_incremental.errors import CheckpointError
from hf_incremental.types import Model

_BASE_WEIGHTS = "base_weights"


def has_adapter(model: Model) -> bool:
    return bool(getattr(model, "peft_config", None))


def adapter_record(model: Model) -> dict[str, Any]:
    """What the adapter's file said about its state and labels."""
    records = (record_in(config.auto_mapping) for config in getattr(model, "peft_config", {}).values())
    return next(filter(None, records), {})


def record_in_adapter(model: Model) -> None:
    """Copy the state id and labels to where PEFT's own `save_pretrained` keeps them."""
    for config in _own_configs(model):
        config.auto_mapping = (config.auto_mapping or {}) | {RECORD: _record(model)}


def pin_base(model: Model, commit: str) -> None:
    """For a base model whose repository will move on with its next task."""
    for config in _own_configs(model):
        config.revision = config.revision or commit


def unname_base(model: Model) -> bool:
    """For a base model that is no longer what its name says. Returns whether an adapter still had that name."""
    named = [config for config in _own_configs(model) if config.base_model_name_or_path]
    for config in named:
        # PEFT would fill None in again.
        config.base_model_name_or_path = ""
    return bool(named)


def _own_configs(model: Model) -> list[PreTrainedConfig]:
    """Copies, since scripts wrap several models with one `LoraConfig`."""
    configs = getattr(model, "peft_config", {})
    configs.update({name: copy.copy(config) for name, config in configs.items()})
    return list(configs.values())


def name_outputs(model: Model, labels: list[str]) -> None:
    """PEFT's loaders leave a head's outputs unnamed."""
    present = model_labels(model)
    if len(present) == len(labels) and all(map(is_placeholder, present)):
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {label: index for index, label in enumerate(labels)}


def restore_settings(config: PreTrainedConfig, record: dict[str, Any]) -> None:
    for key, kind in (("problem_type", str), ("pad_token_id", int)):
        if isinstance(record.get(key), kind):
            setattr(config, key, record[key])


def write_adapter(model: Model, folder: Path | None) -> None:
    """The adapter's two files, at the top of `folder` whatever the adapter is called."""
    if len(model.peft_config) > 1:
        raise CheckpointError(
            f"A checkpoint holds one adapter, and this model has {sorted(model.peft_config)}. Delete or merge the rest."
        )
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    # PEFT also writes a model card, with local paths in it, over any that is there.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = {"save_embedding_layers": True} if _was_resized(model) else {}
        reshard(model)
        # PEFT gathers any shards of the adapter, for which a process that has failed would never come.
        names = gathered(_base_weights(model))[0]
        held = unwrapped(model).state_dict() if names else {}
        changed = {name: whole(held[name]) for name in names if name in held}
        with replaced(model.config, distributed_config=None):
            model.save_pretrained(scratch, is_main_process=bool(folder), **options)
        if folder is None:
            return
        written = next(Path(scratch).rglob(ADAPTER_CONFIG))
        add_to_file(written.with_name(ADAPTER_WEIGHTS), changed)
        written.with_name(ADAPTER_WEIGHTS).replace(folder / ADAPTER_WEIGHTS)
        settings = read_json(written)
    settings["auto_mapping"] = (settings.get("auto_mapping") or {}) | {RECORD: _record(model)}
    if (base := settings.get("base_model_name_or_path")) and Path(base).is_dir():
        settings["base_model_name_or_path"] = str(Path(base).resolve())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _was_resized(model: Model) -> bool:
    """PEFT would leave new tokens out where it cannot ask the Hub for the base model's vocabulary."""
    name, size = model.config.name_or_path, getattr(model.config, "vocab_size", None)
    if not is_hub_id(name) or unwrapped(model) is model:
        return False
    revision = next(iter(model.peft_config.values())).revision
    cached = try_to_load_from_cache(name, CONFIG, revision=revision)
    return isinstance(cached, str) and read_json(Path(cached)).get("vocab_size", size) != size


def _base_weights(model: Model) -> list[str]:
    """With those that were recorded before a loader or sharding replaced the tensors."""
    recorded = adapter_record(model).get(_BASE_WEIGHTS)
    return sorted({*changed_weights(model), *map(str, recorded if isinstance(recorded, list) else ())})


def _record(model: Model) -> dict[str, Any]:
    kept = {key: getattr(model.config, key, None) for key in (STATE_ID, "problem_type", "pad_token_id", "vocab_size")}
    kept |= {_BASE_WEIGHTS: names} if (names := _base_weights(model)) else {}
    return kept | {"architecture": type(unwrapped(model)).__name__.removeprefix("FSDP"), "labels": model_labels(model)}
