"""Find out before the work whether `--output` can take a checkpoint."""

import os
from pathlib import Path

from hf_incremental.checkpoint.publish import HIDDEN, check_destination, current_version
from hf_incremental.checkpoint.state import FOLDER, MANIFEST
from hf_incremental.errors import CheckpointError


def check_output(output: Path, model: str) -> None:
    """It must be new, empty, a checkpoint, or the model's own folder."""
    check_destination(output)
    nearest = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise CheckpointError(f"{output} cannot be written, because {nearest} is not a writable folder.")
    if not output.exists() or output.resolve() == Path(model).resolve():
        return
    names = [path.name for path in output.iterdir()]
    ours = (current_version(output) / FOLDER / MANIFEST).exists() or any(name.startswith(HIDDEN) for name in names)
    if not ours and (others := [name for name in names if not name.startswith((".", "checkpoint-"))]):
        raise CheckpointError(
            f"{output} is not a checkpoint, and holds other files, such as {min(others)}. Name a new or empty folder."
        )
