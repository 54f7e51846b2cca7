"""Write a model, its processor and its state as one checkpoint."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hf_incremental.backend.distributed import distributed_context
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.notes import note_adapter
from hf_incremental.checkpoint.publish import publish
from hf_incremental.checkpoint.shards import write_sharded
from hf_incremental.checkpoint.state_files import check_state, write_state
from hf_incremental.checkpoint.succession import refusal
from hf_incremental.checkpoint.wrapping import has_adapter, write_adapter
from hf_incremental.errors import CheckpointError
from hf_incremental.types import Model, Processor

if TYPE_CHECKING:
    from transformers import TrainingArguments


class RefusedSave(CheckpointError):
    """The folder holds a change that the model lacks."""


def saving(model: Model, args: TrainingArguments) -> AbstractContextManager[None]:
    """Every process takes part in saving a sharded model, and hears if that fails. No other save waits for them."""
    return distributed_context(args) if is_sharded(model) else nullcontext()


def write_model(model: Model, processor: Processor, folder: Path | None, resumable: bool = False) -> None:
    """A process without a `folder` only hands over any shards that it has."""
    if not (folder or is_sharded(model)):
        return
    if has_adapter(model):
        write_adapter(model, folder)
    elif is_sharded(model):
        write_sharded(model, folder)
    else:
        # One file, because the commit points to one. `Trainer` resumes only from in-memory tensor names.
        model.save_pretrained(folder, max_shard_size=2**62, save_original_format=not resumable)
    if folder and processor is not None:
        processor.save_pretrained(folder)


def save_checkpoint(
    model: Model, processor: Processor, folder: Path | None, objection: Callable[[], str | None] | None = None
) -> None:
    """`objection` is asked under the folder's lock. It gives the words for a change that the save would undo."""
    state = attached(model)
    if state and (folder or is_sharded(model)):
        check_state(state, model, "in memory")
    if folder is None:
        write_model(model, processor, None)
        return

    def write(stage: Path) -> None:
        if change := objection and objection():
            raise RefusedSave(refusal(folder, change))
        write_model(model, processor, stage)
        if state:
            write_state(state, stage)

    publish(folder, write, has_adapter(model))
    if has_adapter(model):
        note_adapter(folder)


def rescued(error: CheckpointError, model: Model, processor: Processor, folder: Path) -> CheckpointError:
    """The error of a save to `folder`, once the model has been saved beside that, or else in the temporary folder."""
    # The other processes of a sharded model have left the save.
    for parent in () if is_sharded(model) else (folder.absolute().parent, None):
        with suppress(OSError):
            place = Path(tempfile.mkdtemp(prefix=f"{folder.absolute().name}-unsaved-", dir=parent))
            try:
                save_checkpoint(model, processor, place)
            except CheckpointError:
                shutil.rmtree(place)
                continue
            return CheckpointError(
                f"{error}\nThe new checkpoint is kept in {place}. Delete it once you do not need it: it may hold rows "
                "that were deleted elsewhere."
            )
    return error
