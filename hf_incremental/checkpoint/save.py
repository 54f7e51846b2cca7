"""Write a model, its processor and its state as one checkpoint."""

from pathlib import Path

from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.notes import note_adapter
from hf_incremental.checkpoint.publish import publish
from hf_incremental.checkpoint.state_files import check_state, write_state
from hf_incremental.checkpoint.wrapping import has_adapter, write_adapter
from hf_incremental.types import Model, Processor


def write_model(model: Model, processor: Processor, folder: Path, resumable: bool = False) -> None:
    if has_adapter(model):
        write_adapter(model, folder)
    else:
        # One file, because the commit points to one. `Trainer` resumes only from in-memory tensor names.
        model.save_pretrained(folder, max_shard_size=2**62, save_original_format=not resumable)
    if processor is not None:
        processor.save_pretrained(folder)


def save_checkpoint(model: Model, processor: Processor, folder: Path) -> None:
    state = attached(model)
    if state:
        check_state(state, model, "in memory")

    def write(stage: Path) -> None:
        write_model(model, processor, stage)
        if state:
            write_state(state, stage)

    publish(folder, write, has_adapter(model))
    if has_adapter(model):
        note_adapter(folder)
