"""The flags that `TrainingArguments` takes."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from transformers import HfArgumentParser, TrainingArguments

from hf_incremental.backend.products import bfloat16_is_native
from hf_incremental.config import check_range
from hf_incremental.errors import IncrementalError
from hf_incremental.tasks import TaskType

DEFAULTS = {
    "per_device_train_batch_size": None,
    "per_device_eval_batch_size": None,
    "learning_rate": None,
    "gradient_accumulation_steps": None,
    "gradient_checkpointing": None,
    "num_train_epochs": None,
    "warmup_steps": 0.1,
    "train_sampling_strategy": "group_by_length",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": False,
}
_USUAL = {"learning_rate": 1e-4, "gradient_accumulation_steps": 1}
# Transformers has renamed the first, and warns of it.
_CHECKPOINTING = [
    name for name in ("gradient_checkpointing", "activation_checkpointing") if hasattr(TrainingArguments, name)
]


def idle_flags(flags: list[str]) -> list[str]:
    """The training flags that set neither the device, the precision nor the progress bars."""
    given = (flag.partition("=")[0].replace("_", "-") for flag in flags if flag.startswith("--"))
    return [
        flag for flag in given if flag not in ("--use-cpu", "--bf16", "--fp16", "--disable-tqdm") and "hub" not in flag
    ]


def training_values(flags: list[str]) -> dict[str, Any]:
    """Checked before any model is loaded."""
    parser = HfArgumentParser(
        TrainingArguments, prog="hf-incremental learn", usage=argparse.SUPPRESS, allow_abbrev=False
    )
    parser.set_defaults(**DEFAULTS, bf16=None, use_cpu=not torch.accelerator.is_available())
    values = vars(parser.parse_args(flags))
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        check_range(name, 1 if values[name] is None else values[name], Integral, 1)
    for name in ("learning_rate", "num_train_epochs", "dataloader_num_workers"):
        check_range(name, values[name] or 0, Real, 0)
    for name in ("seed", "data_seed"):
        check_range(name, values[name] or 0, Integral, 0, 2**31)
    if (resumed := values["resume_from_checkpoint"]) and not (Path(resumed) / "trainer_state.json").is_file():
        raise IncrementalError(
            f"{resumed} cannot be resumed from. Name a checkpoint-N folder that --save-strategy wrote."
        )
    return values


def training_arguments(
    values: dict[str, Any],
    task: TaskType | type[TaskType],
    output: Path,
    scratch: str,
    rows: int = 1,
    defaults: dict[str, float] | None = None,
) -> TrainingArguments:
    values, defaults = dict(values), {"per_device_train_batch_size": task.batch_size} | (defaults or {})
    if values["per_device_train_batch_size"]:
        defaults.pop("gradient_accumulation_steps", None)
    if (
        not (values["per_device_train_batch_size"] or values["per_device_eval_batch_size"])
        and values["eval_strategy"] == "no"
    ):
        # Passes outside the loop are then bounded by their tokens alone.
        values["per_device_eval_batch_size"] = task.inference_batch_size
    checkpoints = defaults.pop("gradient_checkpointing", False)
    if all(values[name] is None for name in _CHECKPOINTING):
        values[_CHECKPOINTING[-1]] = checkpoints
    values |= {name: value for name, value in (_USUAL | defaults).items() if values[name] is None}
    size = values["per_device_train_batch_size"]
    values["per_device_eval_batch_size"] = values["per_device_eval_batch_size"] or size
    if values["bf16"] is None:
        values["bf16"] = not values["fp16"] and bfloat16_is_native()
    if values["num_train_epochs"] is None:
        values["num_train_epochs"] = task.epochs(rows / size)
    values["hub_model_id"] = values["hub_model_id"] or output.absolute().name
    # `Trainer` creates its folder at once, and a task that fails should leave nothing behind.
    values["output_dir"] = values["output_dir"] or (scratch if values["save_strategy"] == "no" else str(output))
    metrics = ["loss", "accuracy"] if task.metric == "accuracy" else ["loss"]
    if (metric := values["metric_for_best_model"]) and metric.removeprefix("eval_") not in metrics:
        raise IncrementalError(f"--metric-for-best-model must be {' or '.join(metrics)}; got {metric!r}.")
    with blamed_on_flags():
        return TrainingArguments(**values)


@contextmanager
def blamed_on_flags() -> Iterator[None]:
    """Transformers refuses a setting, or misses a package that it needs, with many kinds of exception."""
    try:
        yield
    except IncrementalError:
        raise
    except Exception as error:
        raise IncrementalError(f"The training flags cannot be used: {error}") from None
