"""`hf-incremental learn`."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TextIO

import torch
from transformers import HfArgumentParser, PrinterCallback, ProgressCallback, TrainingArguments, set_seed

from hf_incremental.checkpoint.locate import MARK, attach, attached, find_state, learned_labels
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.destination import Destination
from hf_incremental.cli.models import ModelSource, bfloat16_is_native
from hf_incremental.cli.summary import summary, tell
from hf_incremental.config import IncrementalConfig, check_range
from hf_incremental.errors import IncrementalError
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.labels import model_labels
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.tasks import TASK_TYPES, TaskType, task_type
from hf_incremental.trainer.row_sets import RowSet
from hf_incremental.trainer.trainer import IncrementalTrainer

DEFAULTS = {
    "per_device_train_batch_size": 32,
    "learning_rate": 1e-4,
    "num_train_epochs": 2,
    "warmup_steps": 0.1,
    "train_sampling_strategy": "group_by_length",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": False,
}


class _Bar(ProgressCallback):
    """The progress bar, without the dictionary of timings that `Trainer` prints below it."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "train_runtime" not in logs:
            super().on_log(args, state, control, logs, **kwargs)


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    config, options = filled(IncrementalConfig, arguments), filled(ReadOptions, arguments)
    destination = Destination(arguments)
    output = destination.path
    with tempfile.TemporaryDirectory() as scratch:
        args = _training_arguments(arguments.training_flags, output, scratch)
        set_seed(args.seed)
        model, processor = _load(arguments, output)
        attach(model, find_state(model, arguments.incremental_state))
        known = model_labels(model) if learned_labels(model, attached(model)) else []
        kind = _task_type(model, arguments.task)
        read = partial(read_examples, options=options, target=kind.file_target)
        training, evaluation = read(arguments.train, known_labels=known), None
        tell(training.notes)
        new = {label for target in training.rows["label"][:] for label in kind.labels_of(target)}.difference(known)
        labels = [*known, *sorted(new)]
        if destination.replaces:
            rows = DatasetRows(training.rows, model, processor)
            destination.check_replacement(attached(model), RowSet(rows, kind.targets(rows, known)).digest)
        if isinstance(model, SSFNModel) and (idle := _idle_flags(arguments.training_flags)):
            tell([f"The SSFN head takes no training steps, so {', '.join(idle)} had no effect. See --method."])
        if arguments.eval:
            evaluation = read(arguments.eval, known_labels=labels, default_split="test", training=False)
            tell(evaluation.notes)
        elif args.eval_strategy != "no":
            raise IncrementalError("--eval-strategy needs rows to evaluate on. Name them with --eval.")
        with _blamed_on_flags():
            trainer = IncrementalTrainer(
                model=model,
                args=args,
                train_dataset=training.rows,
                eval_dataset=evaluation and evaluation.rows,
                processing_class=processor,
                compute_metrics=_accuracy,
                incremental=config,
            )
            # These would otherwise fail only once the rows have been read by the model.
            trainer.create_optimizer_and_scheduler(1)
            trainer.optimizer = trainer.lr_scheduler = None
        trainer.remove_callback(PrinterCallback)
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(_Bar)
        trainer.train(args.resume_from_checkpoint)
        destination.save(model, processor)
    print(summary(trainer.history, isinstance(model, SSFNModel), output), file=results)


def _load(arguments: argparse.Namespace, output: Path) -> tuple[Any, Any]:
    source, method = ModelSource(arguments.model), arguments.method
    if source.is_ssfn and method == "finetune":
        raise IncrementalError(f"{source.name} has an SSFN head, which cannot be fine-tuned. Leave out --method.")
    if source.is_ssfn or method == "finetune" or (method == "auto" and source.is_classifier):
        return source.load()
    if source.is_classifier:
        has_state = getattr(source.config, MARK, None) and arguments.incremental_state != "none"
        if has_state or output.resolve() == Path(source.name).resolve():
            raise IncrementalError(
                f"A new SSFN head would lose the labels of {source.name}. Leave out --method to keep them. To use "
                "only its encoder, pass --incremental-state none and another --output."
            )
        tell([f"Only the encoder of {source.name} is used. The new head does not have its labels."])
    return source.load_with_new_ssfn_head()


def _idle_flags(flags: list[str]) -> list[str]:
    """The training flags that set neither the device, the precision nor the progress bars."""
    given = (flag.partition("=")[0].replace("_", "-") for flag in flags if flag.startswith("--"))
    return [flag for flag in given if flag not in ("--use-cpu", "--bf16", "--fp16", "--disable-tqdm")]


def _task_type(model: Any, flag: str | None) -> TaskType:
    wanted = next((kind for kind in TASK_TYPES if kind.flag == flag), task_type(model))
    if not model.config.id2label:
        model.config.problem_type = wanted.problem_type
    elif wanted.flag != task_type(model).flag:
        raise IncrementalError(
            f"--task {flag} does not fit this model, whose task is {task_type(model).flag}. Start from a bare encoder, "
            "with the SSFN head."
        )
    return wanted


def _training_arguments(flags: list[str], output: Path, scratch: str) -> TrainingArguments:
    parser = HfArgumentParser(
        TrainingArguments, prog="hf-incremental learn", usage=argparse.SUPPRESS, allow_abbrev=False
    )
    parser.set_defaults(**DEFAULTS, bf16=None, use_cpu=not torch.accelerator.is_available())
    values = vars(parser.parse_args(flags))
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        check_range(name, values[name], Integral, 1)
    for name in ("learning_rate", "num_train_epochs", "dataloader_num_workers"):
        check_range(name, values[name], Real, 0)
    for name in ("seed", "data_seed"):
        check_range(name, values[name] or 0, Integral, 0, 2**31)
    if (resumed := values["resume_from_checkpoint"]) and not (Path(resumed) / "trainer_state.json").is_file():
        raise IncrementalError(
            f"{resumed} cannot be resumed from. Name a checkpoint-N folder that --save-strategy wrote."
        )
    if values["bf16"] is None:
        values["bf16"] = not values["fp16"] and bfloat16_is_native()
    # `Trainer` creates its folder at once, and a task that fails should leave nothing behind.
    values["output_dir"] = values["output_dir"] or (scratch if values["save_strategy"] == "no" else str(output))
    if (metric := values["metric_for_best_model"]) and metric.removeprefix("eval_") not in ("loss", "accuracy"):
        raise IncrementalError(f"--metric-for-best-model must be loss or accuracy; got {metric!r}.")
    with _blamed_on_flags():
        return TrainingArguments(**values)


@contextmanager
def _blamed_on_flags() -> Iterator[None]:
    """Transformers refuses a setting, or misses a package that it needs, with many kinds of exception."""
    try:
        yield
    except IncrementalError:
        raise
    except Exception as error:
        raise IncrementalError(f"The training flags cannot be used: {error}") from None


def _accuracy(output: Any) -> dict[str, float]:
    return {"accuracy": float((output.predictions.argmax(1) == output.label_ids).mean())}
