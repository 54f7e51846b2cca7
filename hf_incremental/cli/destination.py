"""Find out before the work whether `--output` can take a checkpoint without loss."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from hf_incremental.checkpoint.layout import FOLDER, HIDDEN, MANIFEST
from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.publish import check_destination, current_version
from hf_incremental.checkpoint.save import save_checkpoint
from hf_incremental.checkpoint.wrapping import has_adapter
from hf_incremental.data.digests import REMOVED
from hf_incremental.errors import CheckpointError
from hf_incremental.state import State
from hf_incremental.types import Model, Processor


class Destination:
    """It must be new, empty, a checkpoint, or the model's own folder."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.path = output = Path(arguments.output)
        check_destination(output)
        nearest = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise CheckpointError(f"{output} cannot be written, because {nearest} is not a writable folder.")
        sources = arguments.model if isinstance(arguments.model, list) else [arguments.model]
        self._free = (
            arguments.overwrite or not output.exists() or output.resolve() in [Path(one).resolve() for one in sources]
        )
        self._manifest = current_version(output) / FOLDER / MANIFEST
        if self._free or self._manifest.exists():
            return
        names = [path.name for path in output.iterdir()]
        others = [name for name in names if not name.startswith((".", "checkpoint-"))]
        if others and not any(name.startswith(HIDDEN) for name in names):
            raise CheckpointError(
                f"{output} is not a checkpoint, and holds other files, such as {min(others)}. Name a new one."
            )

    @property
    def replaces(self) -> bool:
        """Whether the folder holds another checkpoint than the one being continued."""
        return not self._free and self._manifest.exists()

    def check_replacement(self, state: State | None, upcoming: str | None = None) -> None:
        """Refuse to undo what the checkpoint there has learned or forgotten, as a stale --model would.
        `upcoming` is the digest of a task that `state` is about to learn."""
        if not self.replaces:
            return
        kept = (_steps(state.tasks, state.ssfn) if state else set()) | {upcoming}
        try:
            manifest = json.loads(self._manifest.read_bytes())
            lost = _steps(manifest["tasks"], manifest["ssfn"]) - kept
        except (ValueError, KeyError, TypeError):
            lost = {"unreadable"}
        if lost:
            raise CheckpointError(
                f"The checkpoint in {self.path} has learned or forgotten rows that the new one has not, and that "
                "would be lost. To continue it, name it as --model. To replace it, pass --overwrite."
            )

    def check_model(self, model: Model) -> None:
        """An adapter and a whole model cannot replace each other."""
        check_destination(self.path, has_adapter(model))

    def save(self, model: Model, processor: Processor) -> None:
        self.check_replacement(attached(model))
        save_checkpoint(model, processor, self.path)


def _steps(tasks: list[dict[str, Any]], ssfn: dict[str, Any]) -> set[str | None]:
    removed = (f"{REMOVED} {digest}" for digest, status in ssfn.get("digests", {}).items() if status == REMOVED)
    return {*(task["digest"] for task in tasks), *removed}
