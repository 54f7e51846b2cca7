"""What a checkpoint carries besides its weights, and the files that hold it."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
from pyarrow import parquet
from safetensors.torch import load, save_file
from torch import Tensor

from hf_incremental import __version__
from hf_incremental.checkpoint import contents
from hf_incremental.checkpoint.fingerprint import matches
from hf_incremental.checkpoint.layout import ADAPTER_WEIGHTS, WEIGHTS, holds_adapter
from hf_incremental.checkpoint.manifest import FORMAT_VERSION, checksum, file_checksum, parse_manifest, sealed
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import CheckpointError
from hf_incremental.head import find_head

FOLDER = "incremental"
MANIFEST = "manifest.json"
REPLAY = "replay.parquet"
IMPORTANCE = "importance.safetensors"
STATISTICS = "statistics.safetensors"
TENSOR_FILES = {IMPORTANCE: "importance", STATISTICS: "statistics"}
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
    lineage: dict[str, Any] = field(default_factory=dict, init=False)
    """The base model, and the ids of earlier states. `attach` fills it in, also for a copy made by `replace`."""

    @property
    def id(self) -> str:
        """Written to the model's configuration, where it says that a state exists, and which."""
        rows = [[task.get("digest") for task in self.tasks], self.ssfn.get("digests")]
        return checksum(json.dumps([self.fingerprint, self.labels, rows]).encode())[:16]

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

    def check_contents(self, model: Any, place: str) -> None:
        """For a state that was read: whether its tensors and rows fit the model."""
        if self.method == "finetune":
            with _unsound(place, MANIFEST):
                contents.check_settings(self.settings)
                contents.check_labels(self.task, self.labels, model)
        with _unsound(place, IMPORTANCE):
            contents.check_importance(self.importance, model)
        with _unsound(place, STATISTICS):
            contents.check_statistics(self.statistics)
            if self.method == "finetune" and self.labels and self.statistics:
                contents.check_label_statistics(self.statistics, len(self.labels), find_head(model).in_features)
                contents.check_recall(self.statistics, len(self.labels), model)
        if self.replay is not None:
            with _unsound(place, REPLAY):
                contents.check_rows(self.replay, self.task, self.labels, len(self.tasks), model)

    def write(self, model_folder: Path) -> None:
        """`model_folder` holds the model's own files, and nothing else."""
        files = [path.relative_to(model_folder).as_posix() for path in model_folder.rglob("*") if path.is_file()]
        weights = model_folder / (ADAPTER_WEIGHTS if holds_adapter(model_folder) else WEIGHTS)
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
            **{key: getattr(self, key) for key in ("id", *_DESCRIBED, "lineage")},
            "files": sorted(files),
            "weights_checksum": file_checksum(weights),
            "checksums": {path.name: file_checksum(path) for path in sorted(folder.iterdir())},
        }
        (folder / MANIFEST).write_bytes(sealed(manifest))

    @classmethod
    def read(cls, fetch: Callable[[str], bytes], source: str) -> "State":
        """`fetch` gives the content of a file in the state's folder."""
        manifest = parse_manifest(fetch(MANIFEST), f"{source}/{MANIFEST}")
        state = cls(**{key: manifest[key] for key in _DESCRIBED})
        state.lineage = manifest["lineage"]
        # Only these names are ever opened, whatever a manifest lists.
        for name in manifest["checksums"].keys() & {REPLAY, *TENSOR_FILES}:
            content = fetch(name)
            if checksum(content) != manifest["checksums"][name]:
                raise CheckpointError(
                    f"{source}/{name} is truncated or altered: its checksum is not the manifest's. Copy it again."
                )
            with _unsound(source, name):
                if name == REPLAY:
                    state.replay = contents.read_rows(content)
                else:
                    setattr(state, TENSOR_FILES[name], load(content))
        return state


def _unsound(place: str, name: str) -> AbstractContextManager[None]:
    return reported(
        f"{place}/{name} cannot be used",
        "Ask its author for a sound checkpoint, or set `incremental_state` to 'none' to go on without the state.",
    )
