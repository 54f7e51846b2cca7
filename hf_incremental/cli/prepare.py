"""`hf-incremental prepare`."""

import argparse
import tempfile
from typing import TextIO

from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.data import read_rows, read_unlabeled
from hf_incremental.cli.destination import Destination
from hf_incremental.cli.learn import CommandTrainer
from hf_incremental.cli.training_flags import training_arguments, training_values
from hf_incremental.config import IncrementalConfig
from hf_incremental.tasks import task_type


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    config, destination = filled(IncrementalConfig, arguments), Destination(arguments)
    values = training_values(arguments.training_flags)
    model, processor = ModelSource(arguments.model, arguments.base_model).load_trained()
    task, rows, collator = task_type(model), None, None
    if arguments.data:
        known = task.names if task.has_labels else []
        rows, collator = read_rows(arguments.data, arguments, model, processor, known, training=True)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = CommandTrainer(
            destination,
            model=model,
            args=training_arguments(values, task, destination.path, scratch),
            train_dataset=rows,
            processing_class=processor,
            data_collator=collator,
            incremental=config,
            incremental_state=arguments.incremental_state,
            unlabeled_dataset=read_unlabeled(arguments, model, processor),
        )
        trainer.prepare()
        trainer.deliver(results)
