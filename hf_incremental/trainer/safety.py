"""A task that fails leaves the model as it was."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from hf_incremental.backend.distributed import distributed_context, gathered
from hf_incremental.checkpoint.locate import STATE_ID
from hf_incremental.checkpoint.publish import read_config
from hf_incremental.checkpoint.wrapping import record_in_adapter
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.head import head_values, set_head
from hf_incremental.tasks import task_type


def check_resumable(checkpoint: str | bool | None, output_dir: str, model: Any) -> None:
    """Tasks often share an output folder, and another task's last checkpoint would pass for this one, finished."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True else checkpoint
    if folder and read_config(Path(folder)).get(STATE_ID) != getattr(model.config, STATE_ID):
        raise CheckpointError(
            f"{folder} is not a checkpoint of this task. Resume with the model and the rows that it started from, "
            "or leave out `resume_from_checkpoint`."
        )


class Snapshot:
    """A copy, on the CPU, of all that a task can change."""

    def __init__(self, model: Any) -> None:
        self._model = model
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self._values = {
            name: value.to("cpu", copy=True) for name, value in model.state_dict().items() if name not in frozen
        }
        self._head = None if task_type(model).is_language else (model_labels(model), *head_values(model))
        self._config = copy.deepcopy(vars(model.config))

    def restore(self) -> None:
        if self._head:
            set_head(self._model, *self._head)
        self._model.load_state_dict(self._values, strict=False)
        self._model.zero_grad()
        vars(self._model.config).clear()
        vars(self._model.config).update(self._config)
        record_in_adapter(self._model)


class FiniteLoss(TrainerCallback):
    """Stops training once the loss is NaN or infinite. `Trainer` would hide that in its logs and go on."""

    def __init__(self) -> None:
        self._finite = torch.tensor(True)

    def watch(self, finite: Tensor) -> None:
        self._finite = finite & self._finite

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Reading the flag makes the host wait for an accelerator or another process, so it is then read seldom.
        is_free = self._finite.is_cpu and args.world_size == 1
        if is_free or control.should_log or control.should_save or control.should_evaluate:
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with distributed_context(args):
            finite = all(gathered(bool(self._finite)))
        if not finite:
            raise IncrementalError(
                f"The loss was NaN or infinite by step {state.global_step}, so the task was not learned and the model "
                f"is as it was. Lower the learning rate, which is {args.learning_rate:g}."
            )


class Optimizers:
    """Gives each task the optimizer and schedule that the first one got."""

    def __init__(self, trainer: Any) -> None:
        self._given = trainer.optimizer, trainer.lr_scheduler
        self._states = [part and copy.deepcopy(part.state_dict()) for part in self._given]
        self.spent: Any = None
        """The optimizer that the latest task left on the trainer."""

    def rewind(self, trainer: Any) -> None:
        trainer.optimizer, trainer.lr_scheduler = self._given
        for part, state in zip(self._given, self._states, strict=True):
            if part is not None:
                part.load_state_dict(copy.deepcopy(state))
