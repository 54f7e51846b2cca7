"""Find out before the work whether `--output` can take a checkpoint without loss."""

import argparse
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.publish import HIDDEN, check_destination, current_version
from hf_incremental.checkpoint.save import save_checkpoint
from hf_incremental.checkpoint.state import FOLDER, MANIFEST
from hf_incremental.errors import CheckpointError
from hf_incremental.files.table import quoted
from hf_incremental.rows.labels import model_labels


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

    def check_replacement(self, labels: Collection[str], tasks: int) -> None:
        """Refuse to replace another checkpoint by one that knows less, as a stale --model would."""
        if self._free or not self._manifest.exists():
            return
        try:
            manifest = json.loads(self._manifest.read_bytes())
            lost, more = set(manifest["labels"]).difference(labels), len(manifest["tasks"]) > tasks
        except (ValueError, KeyError, TypeError):
            lost, more = set(), True
        if lost or more:
            what = f"the labels {quoted(sorted(lost), 5)}" if lost else "later tasks"
            raise CheckpointError(
                f"The checkpoint in {self.path} has {what}, which would be lost. To continue it, name it as --model. "
                "To replace it, pass --overwrite."
            )

    def save(self, model: Any, processor: Any) -> None:
        state = attached(model)
        self.check_replacement(model_labels(model), len(state.tasks) if state else 0)
        save_checkpoint(model, processor, self.path)
