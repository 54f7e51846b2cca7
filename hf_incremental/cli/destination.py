"""Find out before the work whether `--output` can take a checkpoint without loss."""

import argparse
import os
from functools import partial
from pathlib import Path

from hf_incremental.checkpoint.layout import FOLDER, HIDDEN, MANIFEST, current_version
from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.publish import check_destination
from hf_incremental.checkpoint.save import rescued, save_checkpoint
from hf_incremental.checkpoint.succession import lost_change, refusal
from hf_incremental.checkpoint.wrapping import has_adapter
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
        self._overwrite = arguments.overwrite
        is_own = output.resolve() in [Path(one).resolve() for one in sources]
        self.has_state = (current_version(output) / FOLDER / MANIFEST).exists()
        if (
            self.has_state
            and is_own
            and getattr(arguments, "incremental_state", None) == "none"
            and not self._overwrite
        ):
            raise CheckpointError(
                f"--incremental-state none would delete the stored rows and the history in {output}. If the model was "
                "trained further elsewhere, pass --rebuild-state, which keeps them. Otherwise name another --output, "
                "or pass --overwrite."
            )
        if self._overwrite or is_own or self.has_state or not output.exists():
            return
        names = [path.name for path in output.iterdir()]
        others = [name for name in names if not name.startswith((".", "checkpoint-"))]
        if others and not any(name.startswith(HIDDEN) for name in names):
            raise CheckpointError(
                f"{output} is not a checkpoint, and holds other files, such as {min(others)}. Name a new one."
            )

    def check_replacement(self, state: State | None, upcoming: str) -> None:
        """Refuse to undo what the checkpoint there has learned or forgotten, as a stale --model would.
        `upcoming` is the digest of a task that `state` is about to learn."""
        if change := not self._overwrite and lost_change(self.path, state, [upcoming]):
            raise CheckpointError(refusal(self.path, change))

    def check_model(self, model: Model) -> None:
        """An adapter and a whole model cannot replace each other."""
        check_destination(self.path, has_adapter(model))

    def save(self, model: Model, processor: Processor) -> None:
        objection = None if self._overwrite else partial(lost_change, self.path, attached(model))
        try:
            save_checkpoint(model, processor, self.path, objection)
        except CheckpointError as error:
            raise rescued(error, model, processor, self.path) from None
