"""`hf-incremental learn`."""

import argparse
import atexit
import re
import tempfile
from typing import Any, TextIO

from accelerate import PartialState
from transformers import (
    EvalPrediction,
    PrinterCallback,
    ProgressCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)

from hf_incremental.checkpoint.locate import attached, learned_labels
from hf_incremental.checkpoint.publish import settled
from hf_incremental.checkpoint.save import save_checkpoint, saving
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.data import read_rows, read_unlabeled
from hf_incremental.cli.destination import Destination
from hf_incremental.cli.learner import load_learner
from hf_incremental.cli.summary import LISTED_ROWS, summary, tell
from hf_incremental.cli.training_flags import blamed_on_flags, idle_flags, training_arguments, training_values
from hf_incremental.config import IncrementalConfig
from hf_incremental.errors import IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.tasks import task_type
from hf_incremental.trainer.trainer import IncrementalTrainer

MAX_DECIMAL_LABELS = 10


class _Bar(ProgressCallback):
    """The progress bar, without the dictionary of timings that `Trainer` prints below it."""

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **kwargs: Any
    ) -> None:
        if "train_runtime" not in logs:
            super().on_log(args, state, control, logs, **kwargs)


class _Guard(Strategy):
    """Asks the destination before any work whether it may take the result."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def select_examples(self, context: TaskContext) -> None:
        if self._destination.has_state and context.args.should_save:
            self._destination.check_replacement(context.previous, context.examples.digest.digest)


class CommandTrainer(IncrementalTrainer):
    """Shows progress alone, and saves to a destination."""

    def __init__(self, destination: Destination, **options: Any) -> None:
        destination.check_model(options["model"])
        with blamed_on_flags():
            super().__init__(**options, strategies=[_Guard(destination)])
        self._destination, self._earlier_tasks = destination, len(self.history)
        if self.args.world_size > 1:
            atexit.register(PartialState().destroy_process_group)
        self.remove_callback(PrinterCallback)
        if self.pop_callback(ProgressCallback):
            self.add_callback(_Bar)

    def deliver(self, results: TextIO) -> None:
        """Save, push if that was asked for, and say what was done."""
        with saving(self.model, self.args):
            if not self.args.should_save:
                save_checkpoint(self.model, self.processing_class, None)
                return
            self._destination.save(self.model, self.processing_class)
        if len(self.history) > self._earlier_tasks:
            wrong = self.train_dataset.select(self.wrong_corrections[:LISTED_ROWS]) if self.wrong_corrections else []
            print(summary(self.history, isinstance(self.model, SSFNModel), self._destination.path, wrong), file=results)
        else:
            print(f"No row is new or corrected, so {self._destination.path} holds the model as it was.", file=results)
        if self.args.push_to_hub:
            self._push(self._destination.path)
            print(f"Pushed to {self.hub_model_id}", file=results)


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    config, destination = filled(IncrementalConfig, arguments), Destination(arguments)
    values = training_values(arguments.training_flags)
    set_seed(values["seed"])
    model, processor = settled(arguments.model, lambda: load_learner(arguments, values["use_cpu"]))
    task = task_type(model)
    if isinstance(model, SSFNModel):
        # Unless the flag is given, the head finds out whether its encoder bears bfloat16.
        config.auto_bf16 &= values["bf16"] is not False
        values["bf16"] = bool(values["bf16"])
    with tempfile.TemporaryDirectory() as scratch:
        known = task.names if task.has_labels and learned_labels(model, attached(model)) else []
        training, collator = read_rows(arguments.train, arguments, model, processor, known, training=True)
        defaults = task.training_defaults(training, processor, state := attached(model))
        if known and (state is None or state.ledger.is_blank):
            defaults = task.first_defaults(len(training)) | defaults
        args = training_arguments(values, task, destination.path, scratch, len(training), defaults)
        if task.metric == "accuracy" and not (arguments.task or known):
            _question_numbers(set(training["label"][:]))
        if isinstance(model, SSFNModel) and (idle := idle_flags(arguments.training_flags)):
            tell([f"The SSFN head takes no training steps, so {', '.join(idle)} had no effect. See --method."])
        evaluation = None
        if arguments.eval:
            new = (
                {one for target in training["label"][:] for one in task.labels_of(target)} if task.has_labels else set()
            )
            evaluation = read_rows(arguments.eval, arguments, model, processor, [*known, *sorted(new - set(known))])[0]
        elif args.eval_strategy != "no":
            raise IncrementalError("--eval-strategy needs rows to evaluate on. Name them with --eval.")
        trainer = CommandTrainer(
            destination,
            model=model,
            args=args,
            train_dataset=training,
            eval_dataset=evaluation,
            processing_class=processor,
            data_collator=collator,
            compute_metrics=_accuracy if task.metric == "accuracy" else None,
            incremental=config,
            unlabeled_dataset=read_unlabeled(arguments, model, processor),
        )
        with blamed_on_flags():
            # These would otherwise fail only once the rows have been read by the model.
            trainer.create_optimizer_and_scheduler(1)
            trainer.optimizer = trainer.lr_scheduler = None
        trainer.train(args.resume_from_checkpoint)
        trainer.deliver(results)


def _question_numbers(labels: set[str]) -> None:
    decimals = sorted(label for label in labels if re.fullmatch(r"-?\d*[.,]\d+", label))
    if len(decimals) > max(MAX_DECIMAL_LABELS, len(labels) / 2):
        raise IncrementalError(
            f"The labels look like measurements ({quoted(decimals, 3)}). Pass --task regression, or --task "
            "classification if they are names."
        )


def _accuracy(output: EvalPrediction) -> dict[str, float]:
    logits = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
    return {"accuracy": float((logits.argmax(1) == output.label_ids).mean())}
