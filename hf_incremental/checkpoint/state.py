"""What a checkpoint carries besides its weights, and the files that hold it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from pyarrow import parquet
from safetensors.torch import load, save_file
from torch import Tensor

from hf_incremental import __version__
from hf_incremental.checkpoint.fingerprint import matches
from hf_incremental.errors import CheckpointError
from hf_incremental.rows.labels import model_labels

FORMAT_VERSION = 1
FOLDER = "incremental"
MANIFEST = "manifest.json"
REPLAY = "replay.parquet"
TENSOR_FILES = {"importance.safetensors": "importance", "statistics.safetensors": "statistics"}
STATE_FILES = (MANIFEST, REPLAY, *TENSOR_FILES)
_DESCRIBED = ("method", "task", "labels", "settings", "tasks", "fingerprint", "ssfn")


@dataclass
class State:
    method: str
    """Either "finetune" or "ssfn"."""
    task: str
    """The task type, as `--task` names it."""
    labels: list[str]
    """Empty for a language model."""
    settings: dict[str, Any]
    tasks: list[dict[str, Any]]
    fingerprint: list[str]
    ssfn: dict[str, Any] = field(default_factory=dict)
    """What an SSFN head needs besides its statistics."""
    importance: dict[str, Tensor] = field(default_factory=dict, repr=False)
    statistics: dict[str, Tensor] = field(default_factory=dict, repr=False)
    replay: datasets.Dataset | None = None

    @property
    def id(self) -> str:
        """Written to the model's configuration, where it says that a state exists, and which."""
        return _checksum(json.dumps([self.fingerprint, self.labels, len(self.tasks)]).encode())[:16]

    def check(self, model: Any, source: str) -> None:
        if not matches(model, self.fingerprint):
            raise CheckpointError(
                f"The incremental state {source} belongs to other weights than this model's. Load the model and the "
                "state from one checkpoint, without `num_labels` or `ignore_mismatched_sizes`. To go on without the "
                "state, set `incremental_state` to 'none'."
            )
        present_labels = model_labels(model) if self.labels else []
        for index, (stored, present) in enumerate(zip(self.labels, present_labels, strict=False)):
            if stored != present:
                raise CheckpointError(
                    f"Output {index} was learned as {stored!r}, but the model calls it {present!r}. Load the model "
                    "without `id2label`: new labels are added from the rows."
                )

    def write(self, model_folder: Path) -> None:
        folder = model_folder / FOLDER
        folder.mkdir()
        for name, part in TENSOR_FILES.items():
            if tensors := getattr(self, part):
                save_file(tensors, folder / name)
        if self.replay is not None and len(self.replay):
            parquet.write_table(self.replay.with_format("arrow")[:], folder / REPLAY)
        manifest = {
            "format_version": FORMAT_VERSION,
            "written_by": f"hf_incremental {__version__}",
            **{key: getattr(self, key) for key in _DESCRIBED},
            "checksums": {path.name: _checksum(path.read_bytes()) for path in sorted(folder.iterdir())},
        }
        manifest["checksum"] = _own_checksum(manifest)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, fetch: Callable[[str], bytes], source: str) -> "State":
        """`fetch` gives the content of a file in the state's folder."""
        manifest = parse_manifest(fetch(MANIFEST), f"{source}/{MANIFEST}")
        state = cls(**{key: manifest[key] for key in _DESCRIBED})
        # Only these names are ever opened, whatever a manifest lists.
        for name in manifest["checksums"].keys() & {REPLAY, *TENSOR_FILES}:
            content = fetch(name)
            if _checksum(content) != manifest["checksums"][name]:
                raise CheckpointError(
                    f"{source}/{name} is truncated or altered: its checksum is not the manifest's. Copy it again."
                )
            if name == REPLAY:
                state.replay = datasets.Dataset(parquet.read_table(pa.BufferReader(content)))
            else:
                setattr(state, TENSOR_FILES[name], load(content))
        return state


def parse_manifest(content: bytes, name: str) -> dict[str, Any]:
    try:
        manifest = dict(json.loads(content))
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{name} is not a readable manifest ({error!r}). Copy it again.") from None
    if newer:
        raise CheckpointError(
            f"{name} has format version {manifest['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade hf_incremental."
        )
    if manifest.pop("checksum", None) != _own_checksum(manifest) or not manifest.keys() >= {*_DESCRIBED, "checksums"}:
        raise CheckpointError(f"{name} is altered: its content does not match its own checksum. Copy it again.")
    return manifest


def _own_checksum(manifest: dict[str, Any]) -> str:
    """Of the content, so that a change of line endings does no harm."""
    return _checksum(json.dumps(manifest, sort_keys=True).encode())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
