"""Replace the checkpoint in a folder so that, whenever the process dies, the old or the new one opens whole.

Only single files are renamed. Swapping the folder itself would fail on a mounted volume, and would carry off the logs
and other files that live in it.

1. The new checkpoint is written to a hidden folder inside the old one.
2. config.json is replaced by one whose `transformers_weights` points there. This is the commit.
3. The other files are put in their usual places.
4. config.json is replaced by one without the pointer, and the hidden folder is removed.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from hf_incremental.checkpoint.state import FOLDER, STATE_FILES
from hf_incremental.errors import CheckpointError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
HIDDEN = ".incremental"
"""The start of the name of everything that saving leaves in a folder besides the checkpoint."""
_STAGE = f"{HIDDEN}-saving-"
_POINTER = "transformers_weights"


def read_config(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def current_version(folder: Path) -> Path:
    """Where a folder's checkpoint is: in the folder itself, unless a save was cut short after its commit."""
    stage = Path(str(read_config(folder).get(_POINTER, ""))).parent.name
    return folder / stage if stage.startswith(_STAGE) else folder


def check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Name a folder for the checkpoint.")
    if (folder / CONFIG).exists() and "model_type" not in read_config(folder):
        raise CheckpointError(f"{folder / CONFIG} is not a model's, and would be overwritten. Name another folder.")


def publish(folder: Path, write: Callable[[Path], None]) -> None:
    """Make what `write` puts in an empty folder the checkpoint of `folder`. Other files there are left alone."""
    check_destination(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{HIDDEN}.lock"):
            _sweep(folder)
            stage = folder / f"{_STAGE}{uuid.uuid4().hex[:8]}"
            try:
                stage.mkdir()
                write(stage)
                _commit(stage, folder)
            finally:
                _sweep(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Saving to {folder} failed: {error}. The folder's checkpoint, if any, is whole."
        ) from None


def _commit(stage: Path, folder: Path) -> None:
    files = sorted(path.relative_to(stage) for path in stage.rglob("*") if path.is_file() and path != stage / CONFIG)
    for file in files:
        # safetensors writes files that only their owner can read, which breaks a folder that a team shares.
        with suppress(OSError):
            shutil.copymode(stage / CONFIG, stage / file)
    for path in [*stage.rglob("*"), stage]:
        _flush(path)
    # The pointer covers the weights and the state. A tokenizer that the folder lacks must be there before it.
    for file in files:
        if file.parts[0] not in (FOLDER, WEIGHTS) and not (folder / file).exists():
            _place(stage / file, folder / file, stage)
    pointer = stage / "pointer.json"
    pointer.write_text(json.dumps(read_config(stage) | {_POINTER: f"{stage.name}/{WEIGHTS}"}), encoding="utf-8")
    _place(pointer, folder / CONFIG, stage)
    for file in files:
        _place(stage / file, folder / file, stage)
    # Above all, rows that the new checkpoint no longer stores must not stay behind.
    for name in STATE_FILES:
        if not (stage / FOLDER / name).exists():
            (folder / FOLDER / name).unlink(missing_ok=True)
    _place(stage / CONFIG, folder / CONFIG, stage)


def _place(source: Path, target: Path, stage: Path) -> None:
    """Give `target` the content of `source` in one step, and keep `source`, which the pointer may still need."""
    spare = stage / uuid.uuid4().hex
    try:
        spare.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, spare)
    _flush(spare)
    target.parent.mkdir(parents=True, exist_ok=True)
    spare.replace(target)
    _flush(target.parent)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sweep(folder: Path) -> None:
    """Remove what saves have staged, unless it is the current checkpoint."""
    for stage in set(folder.glob(f"{_STAGE}*")) - {current_version(folder)}:
        shutil.rmtree(stage, ignore_errors=True)
