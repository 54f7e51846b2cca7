"""How a trainer saves and pushes."""

import os
from pathlib import Path
from typing import Any

from hf_incremental.checkpoint.save import save_checkpoint, write_model
from hf_incremental.checkpoint.state import FOLDER
from hf_incremental.errors import IncrementalError


class Publishing:
    """The part of `IncrementalTrainerMixin` that writes checkpoints."""

    args: Any
    model: Any
    control: Any
    data_collator: Any
    processing_class: Any
    is_in_train: bool
    _task: Any
    _finish: Any
    _deferred_saves: set[Path]

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Save the model, its processor and its incremental state, whole or not at all."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if self.is_in_train:
            # A callback's save at the end, or over a checkpoint, waits until there is a state to go with the weights.
            if not _internal_call and (self.control.should_training_stop or (folder / FOLDER).exists()):
                self._deferred_saves.add(folder)
            else:
                write_model(self.model, processor, folder, resumable=True)
            return
        if self._task:
            self._finish()
        save_checkpoint(self.model, processor, folder)

    def init_hf_repo(self, token: str | None = None) -> None:
        self.push_to_hub()

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        """Refused, because `Trainer` would upload the replay rows to a public repository."""
        raise IncrementalError(
            "IncrementalTrainer does not push to the Hub, because a checkpoint holds raw replay rows. Call "
            "`save_model`, and upload that folder to a private repository."
        )
