"""Replace the checkpoint in a folder so that, whenever the process dies, the old or the new one opens whole.

Only single files are renamed. Swapping the folder itself would fail on a mounted volume, and would carry off the logs
and other files that live in it.

1. The new checkpoint is written to a hidden folder inside the old one.
2. config.json is replaced by one whose `transformers_weights` points there. This is the commit.
3. The other files are put in their usual places.
4. config.json is replaced by one without the pointer, and the hidden folder is removed.

PEFT follows no pointer, so an adapter's commit is the rename of its weights: from then on, a complete hidden folder
with the same weights is the checkpoint.
"""

import json
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from hf_incremental.checkpoint.filesystem import copy_access, flush, locked
from hf_incremental.checkpoint.foreign_heads import head_beside
from hf_incremental.checkpoint.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMPLETE,
    CONFIG,
    FOLDER,
    LEDGER,
    MANIFEST,
    POINTER,
    REPLAY,
    STAGE,
    STATE_FILES,
    WEIGHTS,
    current_version,
    holds_adapter,
    read_config,
    read_json,
)
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.errors import CheckpointError

_READS = 10


def settled[Loaded](name: str, load: Callable[[], Loaded]) -> Loaded:
    """What `load` reads from one version of the folder `name`, also while that is being saved to."""
    folder = Path(name)
    for attempt in range(_READS - 1):
        with ExitStack() as stack:
            # A reader that may not write cannot lock, and can only try again.
            with suppress(OSError):
                stack.enter_context(locked(folder) if attempt else nullcontext())
            version = _stamp(folder)
            try:
                loaded = load()
            except Exception:
                if _stamp(folder) == version:
                    raise
            else:
                if _stamp(folder) == version:
                    return loaded
    return load()


def _stamp(folder: Path) -> list[object]:
    found: list[object] = [current_version(folder)]
    for name in (CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        with suppress(OSError):
            status = (folder / name).stat()
            found.append((status.st_ino, status.st_mtime_ns))
    return found


def check_destination(folder: Path, adapter: bool | None = None) -> None:
    """`adapter` says what is to be saved, if that is known yet."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Name a folder for the checkpoint.")
    if (folder / CONFIG).exists() and "model_type" not in read_json(folder / CONFIG):
        raise CheckpointError(f"{folder / CONFIG} is not a model's, and would be overwritten. Name another folder.")
    if (folder / CONFIG).exists() and (head := head_beside(str(folder))):
        raise CheckpointError(f"Saving there would break a model. {head.problem}")
    if (folder / FOLDER).is_symlink():
        raise CheckpointError(f"{folder / FOLDER} is a link, and saving would write through it. Name another folder.")
    # Transformers would load the two together, and they would share one state.
    if adapter and (folder / WEIGHTS).exists():
        raise CheckpointError(f"{folder} holds a whole model, which an adapter cannot replace. Name another folder.")
    if adapter is False and holds_adapter(current_version(folder)):
        raise CheckpointError(f"{folder} holds an adapter, which a whole model cannot replace. Name another folder.")


def publish(folder: Path, write: Callable[[Path], None], adapter: bool = False) -> None:
    """Make what `write` puts in an empty folder the checkpoint of `folder`. Other files there are left alone."""
    check_destination(folder, adapter)
    with reported(f"Saving to {folder} failed", "The folder's checkpoint, if any, is whole."):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            _remove_stages(folder)
            stage = folder / f"{STAGE}{uuid.uuid4().hex[:8]}"
            try:
                # Nobody else can read its files before they have their modes.
                stage.mkdir(0o700)
                write(stage)
                _commit(stage, folder)
            finally:
                _remove_stages(folder)


def _commit(stage: Path, folder: Path) -> None:
    adapter = holds_adapter(stage)
    config, weights = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if adapter else (CONFIG, WEIGHTS)
    files = sorted(path.relative_to(stage) for path in stage.rglob("*") if path.is_file() and path != stage / config)
    _keep_access(stage, folder, [*files, Path(config)], weights, config)
    for path in [*stage.rglob("*"), stage]:
        flush(path)
    # The commit covers the weights and the state. A tokenizer that the folder lacks must be there before it.
    for file in files:
        if file.parts[0] not in (FOLDER, weights) and not (folder / file).exists():
            _place(stage / file, folder / file, stage)
    if adapter:
        (stage / COMPLETE).touch()
        flush(stage)
        _place(stage / weights, folder / weights, stage)
        _place(stage / config, folder / config, stage)
    else:
        pointer = stage / "pointer.json"
        pointer.write_text(json.dumps(read_config(stage) | {POINTER: f"{stage.name}/{WEIGHTS}"}), encoding="utf-8")
        copy_access(stage / config, pointer)
        _place(pointer, folder / CONFIG, stage)
    for file in files:
        _place(stage / file, folder / file, stage)
    # Above all, rows that the new checkpoint no longer stores must not stay behind.
    for name in STATE_FILES:
        if not (stage / FOLDER / name).exists():
            (folder / FOLDER / name).unlink(missing_ok=True)
    _place(stage / config, folder / config, stage)
    # This save's own goes last, or an earlier one with the same weights would become current again.
    for complete in sorted(folder.glob(f"{STAGE}*/{COMPLETE}"), key=lambda path: path.parent == stage):
        complete.unlink()


def _keep_access(stage: Path, folder: Path, files: list[Path], weights: str, config: str) -> None:
    """A file gets the mode of the one that it replaces, and a new one that of its nearest kin."""
    for file in files:
        kin = [f"{FOLDER}/{name}" for name in (REPLAY, LEDGER, MANIFEST) if file.parts[0] == FOLDER]
        found = (folder / name for name in (str(file), *kin, weights) if (folder / name).is_file())
        # safetensors writes files that only their owner can read, which breaks a new folder that a team shares.
        copy_access(next(found, stage / config), stage / file)
    for name in (FOLDER, "."):
        copy_access(folder / name, stage / name)


def _place(source: Path, target: Path, stage: Path) -> None:
    """Give `target` the content of `source` in one step, and keep `source`, which the pointer may still need."""
    spare = stage / uuid.uuid4().hex
    try:
        spare.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, spare)
        copy_access(source, spare)
    flush(spare)
    target.parent.mkdir(parents=True, exist_ok=True)
    spare.replace(target)
    flush(target.parent)


def _remove_stages(folder: Path) -> None:
    """Remove what saves have staged, unless it is the current checkpoint."""
    for stage in set(folder.glob(f"{STAGE}*")) - {current_version(folder)}:
        shutil.rmtree(stage, ignore_errors=True)
