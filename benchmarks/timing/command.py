"""Jobs that use the command's insides, and so must not import torch before it does."""

import time
from pathlib import Path
from typing import Any

from hf_incremental import cli
from timing.job import Figures, timed


def learn(flags: list[str]) -> Figures:
    """The seconds of `train`, and of its training steps."""
    cli.imported("learn")
    from hf_incremental.cli.learn import CommandTrainer
    from timing.ours import Clock

    clock, train, figures = Clock(), CommandTrainer.train, {}

    def timed_train(trainer: Any, *args: Any) -> None:
        trainer.add_callback(clock)
        start = time.time()
        train(trainer, *args)
        figures.update(seconds=time.time() - start, loop=clock.times[-1] - clock.times[0])

    CommandTrainer.train = timed_train
    if cli.main(["learn", *flags]):
        raise SystemExit("The command failed.")
    return figures


def stock(model: str, rows: str, flags: list[Any], output: str) -> Figures:
    """The stock `Trainer` on a tagger's or a language model's file, with the command's own reading and arguments."""
    from transformers import DataCollatorForTokenClassification, Trainer

    from hf_incremental.checkpoint.models import ModelSource
    from hf_incremental.cli.data import read_rows
    from hf_incremental.cli.training_flags import training_arguments, training_values
    from hf_incremental.tasks import task_type

    with timed() as figures:
        learner, tokenizer = ModelSource(model).load()
        kind, given = task_type(learner), cli.parse(["learn", "--model", model, "--train", rows, "--output", output])
        training, collator = read_rows(rows, given, learner, tokenizer, [], training=True)
        if kind.has_head:
            found, collator = (
                task_type(learner).encode(training, tokenizer),
                DataCollatorForTokenClassification(tokenizer),
            )
            training = [
                {key: value[0].tolist() for key, value in found.batch([at]).items()} for at in range(len(found))
            ]
        args = training_arguments(training_values(list(map(str, flags))), kind, Path(output), output, len(training))
        trainer = Trainer(learner, args, collator, training, processing_class=tokenizer)
        trainer.train()
        trainer.save_model()
    return figures
