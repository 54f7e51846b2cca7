"""Refuse a model that cannot learn, and leave it as it was if a task fails."""

import copy
import logging
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from hf_incremental.architecture import is_ssfn
from hf_incremental.backend.sharding import local, recover, reshard
from hf_incremental.checkpoint.fingerprint import ADAPTER
from hf_incremental.checkpoint.layout import STATE_ID, read_config
from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.wrapping import has_adapter, record_in_adapter
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.head import head_values, set_head
from hf_incremental.tasks import task_type
from hf_incremental.types import Model

# With more frozen weights than these, float32 might not fit where float16 did.
MAX_WIDENED = 10**9


def check_supported(model: Model) -> None:
    if not hasattr(model, "save_pretrained"):
        raise IncrementalError(f"Expected a Transformers or PEFT model, got {type(model).__name__}.")
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise IncrementalError("Prompt and prefix tuning are not supported. Use an adapter of weights, such as LoRA.")
    task_type(model)


def make_trainable(model: Model, args: TrainingArguments) -> None:
    if is_ssfn(model):
        return
    state, is_all_frozen = attached(model), not any(parameter.requires_grad for parameter in model.parameters())
    if is_all_frozen and state and ADAPTER in state.layers and not has_adapter(model):
        logging.getLogger(__name__).warning("PEFT has left the merged model frozen. All its weights will be trained.")
        model.requires_grad_(True)
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    is_frozen = any(config.inference_mode for config in getattr(model, "peft_config", {}).values())
    if is_frozen and all("modules_to_save" in name for name in trainable):
        raise IncrementalError(
            "The adapter is frozen, so a task would change nothing. Load it with `is_trainable=True`."
        )
    if not trainable:
        raise IncrementalError("All weights of the model are frozen, so a task would change nothing.")
    if not (halves := [parameter for parameter in trainable.values() if parameter.dtype == torch.float16]):
        return
    # In float16, Adam's ε and its squared gradients round to zero.
    frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    if frozen <= MAX_WIDENED and not getattr(model, "is_quantized", False):
        model.float()
    elif args.fp16 or args.bf16:
        for parameter in halves:
            parameter.data = parameter.data.float()
    else:
        raise IncrementalError(
            "Weights in float16 cannot be trained as they are. Set `fp16` or `bf16`, or load the model in bfloat16."
        )
    logging.getLogger(__name__).warning("The model's float16 weights are trained, and saved, in float32.")


def check_resumable(checkpoint: str | bool | None, output_dir: str, model: Model) -> None:
    """Tasks often share an output folder, and another task's last checkpoint would pass for this one, finished."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True else checkpoint
    if folder and read_config(Path(folder)).get(STATE_ID) != getattr(model.config, STATE_ID):
        raise CheckpointError(
            f"{folder} is not a checkpoint of this task. Resume with the model and the rows that it started from, "
            "or leave out `resume_from_checkpoint`."
        )


class Snapshot:
    """A copy, on the CPU, of all that a task can change. Of a sharded model, it has this process's part."""

    def __init__(self, model: Model) -> None:
        self._model, self._config = model, copy.deepcopy(vars(model.config))
        reshard(model)
        frozen = {
            name for name, parameter in model.named_parameters(remove_duplicate=False) if not parameter.requires_grad
        }
        changing = {} if is_ssfn(model) else model.state_dict()
        self._values = {name: local(one).to("cpu", copy=True) for name, one in changing.items() if name not in frozen}
        self._head = (model_labels(model), *head_values(model)) if changing and task_type(model).has_head else None
        self._ssfn_head = getattr(model, "ssfn_head", None)

    def restore(self) -> None:
        if self._head:
            set_head(self._model, *self._head)
        if is_ssfn(self._model):
            self._model.ssfn_head = self._ssfn_head
        recover(self._model)
        for name, values in self._model.state_dict().items():
            if name in self._values:
                local(values).copy_(self._values[name])
        vars(self._model.config).clear()
        vars(self._model.config).update(self._config)
        record_in_adapter(self._model)


class Optimizers:
    """Gives each task the optimizer and schedule that the first one got."""

    def __init__(self, trainer: Trainer) -> None:
        self._given = trainer.optimizer, trainer.lr_scheduler
        self._states = [part and copy.deepcopy(part.state_dict()) for part in self._given]
        self.spent: torch.optim.Optimizer | None = None
        """The optimizer that the latest task left on the trainer."""

    def rewind(self, trainer: Trainer) -> None:
        trainer.optimizer, trainer.lr_scheduler = self._given
        for part, state in zip(self._given, self._states, strict=True):
            if part is not None:
                part.load_state_dict(copy.deepcopy(state))
