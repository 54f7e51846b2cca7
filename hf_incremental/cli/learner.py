"""The model that `learn` trains: its method, its task type, its head and its adapter."""

import argparse
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from hf_incremental.checkpoint.locate import attach, find_state, learned_labels
from hf_incremental.cli.arguments import TASKS, filled
from hf_incremental.cli.models import CLASSIFIERS, ModelSource
from hf_incremental.cli.summary import tell
from hf_incremental.config import check_range
from hf_incremental.data.labels import placeholder
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files import ReadOptions
from hf_incremental.files.roles import LABEL
from hf_incremental.files.running_text import SUFFIXES
from hf_incremental.files.sources import open_table
from hf_incremental.files.table import Request
from hf_incremental.head import FRESH_SPREAD, find_head, note_untrained, set_head
from hf_incremental.tasks import TASK_TYPES, RowTask, TaskType, task_type

_PEFT_TASKS = {"token-classification": "TOKEN_CLS", "causal-lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


def load_learner(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """The model, with its state attached, and its processor."""
    source = ModelSource(arguments.model, arguments.base_model)
    wanted = _wanted(arguments, source)
    has_state = source.has_state and arguments.incremental_state != "none"
    if arguments.new_head and (has_state or source.is_ssfn or source.is_adapter or _in_place(arguments)):
        raise IncrementalError(
            f"--new-head would lose the labels of {source.name}. It is for a model without incremental "
            "state, saved to another folder."
        )
    if _uses_ssfn(arguments, source, wanted):
        model, processor = source.load() if source.is_ssfn else _with_new_ssfn_head(arguments, source, has_state)
    else:
        model, processor = source.load(
            wanted or (None if source.auto_class in CLASSIFIERS or source.has_head else TASK_TYPES[0])
        )
    attach(model, state := find_state(model, arguments.incremental_state))
    is_fresh = not (task_type(model).is_language or learned_labels(model, state))
    if model.config.model_type == "ssfn":
        model.config.problem_type = (wanted or task_type(model)).problem_type if is_fresh else model.config.problem_type
    elif arguments.new_head or (is_fresh and wanted and wanted.flag != task_type(model).flag):
        _replace_head(model, wanted or task_type(model))
    if wanted and wanted.flag != task_type(model).flag:
        raise IncrementalError(
            f"--task {arguments.task} does not fit this model, whose task is {task_type(model).flag}. Start from a "
            "bare encoder" + ("." if state else ", or pass --new-head.")
        )
    return (_with_lora(model, arguments.lora_rank, source) if arguments.lora_rank is not None else model), processor


def _wanted(arguments: argparse.Namespace, source: ModelSource) -> TaskType | None:
    """The task type that was asked for or, for a language model, that the data implies."""
    if arguments.task:
        return next(kind for kind in TASK_TYPES if kind.flag == TASKS[arguments.task])
    own = next((kind for kind in TASK_TYPES if kind.is_language and kind.auto_class == source.auto_class), None)
    if own is None or source.has_state or source.is_adapter:
        return own
    if arguments.method == "ssfn":
        return None
    # Pretrained encoders are saved as masked language models, and decoders make classifiers too.
    is_plain_text = Path(arguments.train).suffix.lower() in SUFFIXES
    if own.flag == "seq2seq" or ((is_plain_text or own.flag == "causal-lm") and not _has_labels(arguments)):
        tell([f"Learning {own.flag}, the model's own task. See --task."])
        return own
    return None


def _has_labels(arguments: argparse.Namespace) -> bool:
    options = filled(ReadOptions, arguments)
    if options.label_column or arguments.train == "-":
        return True
    try:
        with open_table(arguments.train, Request(options, "train", "single_label", predicting=False)) as table:
            return len(table.columns) > 1 and bool(LABEL.matches(table.columns, None))
    except DataError:
        return False


def _uses_ssfn(arguments: argparse.Namespace, source: ModelSource, wanted: TaskType | None) -> bool:
    trains = arguments.method == "finetune" or arguments.lora_rank is not None or arguments.new_head
    if source.is_ssfn or arguments.method == "ssfn":
        if trains or source.is_adapter:
            problem = "has an SSFN head, which cannot be fine-tuned" if source.is_ssfn else "cannot also be fine-tuned"
            raise IncrementalError(f"{source.name} {problem}. Leave out --method and --lora-rank.")
        if wanted and not isinstance(wanted, RowTask):
            raise IncrementalError(f"The SSFN head predicts labels or numbers for whole rows, not {wanted.flag}.")
        return True
    return not (trains or source.has_head or source.is_adapter) and (wanted is None or isinstance(wanted, RowTask))


def _in_place(arguments: argparse.Namespace) -> bool:
    return Path(arguments.output).resolve() == Path(arguments.model).resolve()


def _with_new_ssfn_head(arguments: argparse.Namespace, source: ModelSource, has_state: bool) -> tuple[Any, Any]:
    if has_state or (source.has_head and _in_place(arguments)):
        raise IncrementalError(
            f"A new SSFN head would lose what {source.name} has learned. Leave out --method and --task to keep it. "
            "To use only its encoder, pass --incremental-state none and another --output."
        )
    if source.has_head:
        tell([f"Only the encoder of {source.name} is used. The new head does not have its labels."])
    return source.load_with_new_ssfn_head()


def _replace_head(model: Any, kind: TaskType) -> None:
    if kind.is_language:
        raise IncrementalError("A language model has no head of labels to replace. Leave out --new-head.")
    names = list(map(placeholder, range(1 if kind.flag == "regression" else 2)))
    set_head(
        model, names, FRESH_SPREAD * torch.randn(len(names), find_head(model).in_features), torch.zeros(len(names))
    )
    model.config.problem_type = kind.problem_type
    note_untrained(model, names)


def _with_lora(model: Any, rank: int, source: ModelSource) -> Any:
    check_range("--lora-rank", rank, Integral, 1)
    if source.is_adapter:
        raise IncrementalError(f"{source.name} is an adapter already, and goes on with its own. Leave out --lora-rank.")
    try:
        import peft
    except ImportError:
        raise IncrementalError("--lora-rank needs PEFT. Run `pip install 'hf-incremental[lora]'`.") from None
    kind = task_type(model)
    head = model.get_output_embeddings() if kind.is_language else find_head(model)
    saved = [name for name, module in model.named_modules() if module is head and not kind.is_language]
    task = _PEFT_TASKS.get(
        kind.flag, "SEQ_CLS" if isinstance(kind, RowTask) and model.main_input_name == "input_ids" else None
    )
    # PEFT trains all of a module called "classifier", and the head's own name covers any other.
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and "classifier" not in name
    ]
    if not layers:
        raise IncrementalError(f"{source.name} has no linear layers for LoRA to adapt. Leave out --lora-rank.")
    settings = {"task_type": task, "modules_to_save": None if task else saved or None}
    transposed = isinstance(model.get_submodule(layers[0]), Conv1D)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, fan_in_fan_out=transposed, **settings)
    return peft.get_peft_model(model, config)
