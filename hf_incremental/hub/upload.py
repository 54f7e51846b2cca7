"""The files of a checkpoint that may leave the machine, as they should leave it."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from hf_incremental.checkpoint.containment import is_inner_name
from hf_incremental.checkpoint.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    FOLDER,
    LEDGER,
    MANIFEST,
    REPLAY,
    STATE_FILES,
    STATE_ID,
    WEIGHTS,
    WITHOUT_ROWS,
    as_object,
    current_version,
    holds_adapter,
    is_hub_id,
    read_config,
    record_in,
)
from hf_incremental.checkpoint.manifest import file_checksum, sealed
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.errors import CheckpointError

ROWS, HASHES = f"{FOLDER}/{REPLAY}", f"{FOLDER}/{LEDGER}"
GUESSABLE_ROWS = 20
PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib", ".npy", ".npz")
_SECRETS = ("token", "use_auth_token", "hub_token")


class Upload:
    """What `save_model` wrote to a folder, and nothing else that lies there.

    `hub_rows` is as in `IncrementalConfig`. `base_model` is the Hub id of a base model that was loaded from a folder.
    """

    def __init__(self, folder: Path, hub_rows: str = "private", base_model: str | None = None) -> None:
        self.folder, self._version, self.hub_rows = folder, current_version(folder), hub_rows
        self.is_adapter = holds_adapter(self._version)
        self.config_name, self.weights = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if self.is_adapter else (CONFIG, WEIGHTS)
        self.manifest = manifest = read_manifest(str(folder))
        with reported(f"{folder} cannot be pushed", "Load the model and save it again."):
            self._identity = self._stat()
            checksums = {f"{FOLDER}/{name}": one for name, one in manifest["checksums"].items() if name in STATE_FILES}
            self._verify(checksums | {self.weights: manifest["weights_checksum"]})
            self.files = {name: self._content(name) for name in [*manifest["files"], *checksums]}
            self.config = json.loads((self._version / self.config_name).read_bytes())
        self.base_model = base_model or manifest["lineage"].get("base_model")
        if self.is_adapter:
            self.base_model = base_model or self.config.get("base_model_name_or_path")
            check_base(self.base_model)
            self.config["base_model_name_or_path"] = self.base_model
        if hub_rows == "none" and self.has_rows:
            del self.files[ROWS], manifest["checksums"][REPLAY]
            marked = record_in(self.config["auto_mapping"]) if self.is_adapter else self.config
            marked[STATE_ID] = manifest["id"] + WITHOUT_ROWS
        self.files[self.config_name] = _public_json(self.config)
        self.files[f"{FOLDER}/{MANIFEST}"] = sealed(manifest)

    @property
    def has_rows(self) -> bool:
        return ROWS in self.files

    @property
    def has_ledger(self) -> bool:
        return HASHES in self.files

    def withhold_hashes(self) -> None:
        """Leave out all that would confirm a guess at a row: the ledger, and digests of samples and of few rows."""
        manifest = self.manifest
        self.files.pop(HASHES, None)
        manifest["checksums"].pop(LEDGER, None)
        for change in [*manifest["tasks"], *manifest["edits"]]:
            change.pop("sample", None)
            if "digest" in change and change.get("rows", 0) < GUESSABLE_ROWS:
                change["digest"] = ""
        self.files[f"{FOLDER}/{MANIFEST}"] = sealed(manifest | {"unlisted": []})

    def check_unchanged(self) -> None:
        if self._stat() != self._identity:
            raise CheckpointError(f"{self.folder} was saved to during the push, so nothing was committed. Push again.")

    def _stat(self) -> list[tuple[int, int]]:
        found = [(self._version / name).stat() for name in (self.config_name, self.weights)]
        return [(one.st_ino, one.st_mtime_ns) for one in found]

    def _verify(self, checksums: dict[str, str]) -> None:
        for name, expected in checksums.items():
            if file_checksum(self._version / name) != expected:
                raise ValueError(f"{name} is truncated, altered or another model's: its checksum is not the manifest's")
        if not str(read_config(self._version).get(STATE_ID)).startswith(self.manifest["id"]):
            raise ValueError(f"{self.config_name} belongs to another state")

    def _content(self, name: str) -> Path | bytes:
        path = self._version / name
        hidden = any(part.startswith(".") for part in PurePosixPath(name).parts)
        if not is_inner_name(name) or hidden or name.endswith(PICKLES) or not path.is_file():
            raise ValueError(f"its manifest lists {name!r}, which is missing or not a file that may be uploaded")
        if not path.parent.resolve().is_relative_to(self._version.resolve()):
            raise ValueError(f"{name} is reached through a link")
        return _public_json(json.loads(path.read_bytes())) if name.endswith("config.json") else path


def check_base(name: Any) -> None:
    if not is_hub_id(name):
        raise CheckpointError(
            f"The adapter's base model, {name}, is not on the Hub, so nobody else could load it. Load the base model "
            "by its Hub id, or give that id as `base_model` when you push."
        )


def _public_json(config: dict[str, Any]) -> bytes:
    public = {key: value for key, value in config.items() if not (key in _SECRETS and isinstance(value, str))}
    return (json.dumps(_without_paths(public), indent=2) + "\n").encode()


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Loaders leave where they read from in nested configurations and in a tokenizer's arguments."""
    kept = {key: value for key, value in config.items() if not _is_path(key, value)}
    return {key: _without_paths(value) if as_object(value) else value for key, value in kept.items()}


def _is_path(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and value and key.endswith(("_path", "_file", "_dir"))):
        return False
    return not is_hub_id(value)
