"""The model that `learn` trains: its method, its task type, its head and its adapter."""

import argparse
import os
from numbers import Integral
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from hf_incremental.architecture import is_ssfn
from hf_incremental.checkpoint.foreign_heads import head_tensors, note_foreign_head
from hf_incremental.checkpoint.frozen_base import FrozenBase, widen_heads
from hf_incremental.checkpoint.locate import attach, find_state, learned_labels
from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.arguments import TASKS, filled
from hf_incremental.cli.summary import tell
from hf_incremental.config import check_range
from hf_incremental.data.labels import placeholder
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files import ReadOptions
from hf_incremental.files.examples import has_labels
from hf_incremental.files.running_text import SUFFIXES
from hf_incremental.files.table import quoted
from hf_incremental.head import FRESH_SPREAD, find_head, note_untrained, set_head
from hf_incremental.tasks import TaskType, task_type, task_type_named, task_types
from hf_incremental.types import Model, Processor


def load_learner(arguments: argparse.Namespace, use_cpu: bool) -> tuple[Model, Processor]:
    """The model, with its state attached, and its processor."""
    source = ModelSource(arguments.model, arguments.base_model)
    wanted = _wanted(arguments, source)
    has_state = source.has_state and arguments.incremental_state != "none"
    if arguments.new_head and (has_state or source.is_ssfn or source.is_adapter or _in_place(arguments)):
        raise IncrementalError(
            f"--new-head would lose the labels of {source.name}. It is for a model without incremental "
            "state, saved to another folder."
        )
    frozen = _frozen_base(arguments, source, use_cpu)
    if _uses_ssfn(arguments, source, wanted):
        model, processor = source.load() if source.is_ssfn else _with_new_ssfn_head(arguments, source, has_state)
    else:
        model, processor = source.load(
            wanted or (None if source.has_head else task_type_named("classification")), frozen
        )
    if _in_place(arguments) and (lost := head_tensors(source.unused)):
        raise IncrementalError(
            f"Saving over {source.name} would lose its head ({quoted(lost, 2)}), which this task does not load. "
            "Name another --output."
        )
    note_foreign_head(
        model, None if arguments.new_head or arguments.incremental_state == "none" else source.foreign_head(model)
    )
    attach(model, state := find_state(model, arguments.incremental_state, rebuild=arguments.rebuild_state))
    is_fresh = task_type(model).has_head and not learned_labels(model, state)
    if is_ssfn(model):
        model.config.problem_type = (wanted or task_type(model)).problem_type if is_fresh else model.config.problem_type
    elif arguments.new_head or (is_fresh and wanted and wanted.name != task_type(model).name):
        _replace_head(model, wanted or type(task_type(model)))
    if wanted and wanted.name != task_type(model).name:
        raise IncrementalError(
            f"--task {arguments.task} does not fit this model, whose task is {task_type(model).name}. Start from a "
            "bare encoder" + ("." if state else ", or pass --new-head.")
        )
    model = model if arguments.lora_rank is None else _with_lora(model, arguments.lora_rank, source)
    widen_heads(model)
    return model, processor


def _frozen_base(arguments: argparse.Namespace, source: ModelSource, use_cpu: bool) -> FrozenBase | None:
    if source.is_adapter or arguments.lora_rank is not None:
        accelerator = None if use_cpu else torch.accelerator.current_accelerator()
        # Quantised weights stay where they are loaded, and Accelerate has not yet given this process its device.
        device = f"{accelerator.type}:{os.environ.get('LOCAL_RANK', 0)}" if accelerator else "cpu"
        return FrozenBase(device if arguments.load_in_4bit else None)
    if arguments.load_in_4bit:
        raise IncrementalError("4-bit weights cannot be trained. Add --lora-rank, or leave out --load-in-4bit.")
    return None


def _wanted(arguments: argparse.Namespace, source: ModelSource) -> type[TaskType] | None:
    """The task type that was asked for or, for a language model, that the data implies."""
    if arguments.task:
        return task_type_named(TASKS[arguments.task])
    own = next((one for one in task_types() if not one.has_head and source.auto_class in one.auto_classes), None)
    if own is None or source.has_state or source.is_adapter:
        return own
    if arguments.method == "ssfn":
        return None
    if own.suits_file(Path(arguments.train).suffix.lower() in SUFFIXES, lambda: _has_labels(arguments)):
        tell([f"Learning {own.name}, the model's own task. See --task."])
        return own
    return None


def _has_labels(arguments: argparse.Namespace) -> bool:
    options = filled(ReadOptions, arguments)
    if options.label_column or arguments.train == "-":
        return True
    try:
        return has_labels(arguments.train, options)
    except DataError:
        return False


def _uses_ssfn(arguments: argparse.Namespace, source: ModelSource, wanted: type[TaskType] | None) -> bool:
    trains = arguments.method == "finetune" or arguments.lora_rank is not None or arguments.new_head
    if source.is_ssfn or arguments.method == "ssfn":
        if trains or source.is_adapter:
            problem = "has an SSFN head, which cannot be fine-tuned" if source.is_ssfn else "cannot also be fine-tuned"
            raise IncrementalError(f"{source.name} {problem}. Leave out --method and --lora-rank.")
        if wanted and not wanted.fits_ssfn:
            raise IncrementalError(f"The SSFN head predicts labels or numbers for whole rows, not {wanted.name}.")
        return True
    return not (trains or source.has_head or source.is_adapter) and (wanted is None or wanted.fits_ssfn)


def _in_place(arguments: argparse.Namespace) -> bool:
    return Path(arguments.output).resolve() == Path(arguments.model).resolve()


def _with_new_ssfn_head(arguments: argparse.Namespace, source: ModelSource, has_state: bool) -> tuple[Model, Processor]:
    if has_state or (source.has_head and _in_place(arguments)):
        raise IncrementalError(
            f"A new SSFN head would lose what {source.name} has learned. Leave out --method and --task to keep it. "
            "To use only its encoder, pass --incremental-state none and another --output."
        )
    if source.has_head:
        tell([f"Only the encoder of {source.name} is used. The new head does not have its labels."])
    return source.load_with_new_ssfn_head()


def _replace_head(model: Model, task: type[TaskType]) -> None:
    if not task.has_head:
        raise IncrementalError("A language model has no head of labels to replace. Leave out --new-head.")
    names = list(map(placeholder, range(2 if task.has_labels else 1)))
    set_head(
        model, names, FRESH_SPREAD * torch.randn(len(names), find_head(model).in_features), torch.zeros(len(names))
    )
    model.config.problem_type = task.problem_type
    note_untrained(model, names)


def _with_lora(model: Model, rank: int, source: ModelSource) -> Model:
    check_range("--lora-rank", rank, Integral, 1)
    if source.is_adapter:
        raise IncrementalError(f"{source.name} is an adapter already, and goes on with its own. Leave out --lora-rank.")
    try:
        import peft
    except ImportError:
        raise IncrementalError("--lora-rank needs PEFT. Run `pip install 'hf-incremental[lora]'`.") from None
    task = task_type(model)
    head = task.output_layer()
    saved = [name for name, module in model.named_modules() if module is head and task.has_head]
    # PEFT trains all of a module called "classifier", and the head's own name covers any other.
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and "classifier" not in name
    ]
    if not layers:
        raise IncrementalError(f"{source.name} has no linear layers for LoRA to adapt. Leave out --lora-rank.")
    is_covered = task.peft_task and all(name.startswith(("classifier", "score")) for name in saved)
    settings = {"task_type": task.peft_task, "modules_to_save": None if is_covered else saved or None}
    transposed = isinstance(model.get_submodule(layers[0]), Conv1D)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, fan_in_fan_out=transposed, **settings)
    return peft.get_peft_model(model, config)
