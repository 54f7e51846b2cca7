"""`hf-incremental forget`."""

import argparse
from typing import TextIO

from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.destination import Destination
from hf_incremental.cli.summary import counted, tell
from hf_incremental.data.labels import model_labels
from hf_incremental.edit.labels import retire_label
from hf_incremental.edit.sums import forget_rows
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.files.table import quoted
from hf_incremental.tasks import task_type


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    output, source = Destination(arguments), ModelSource(arguments.model, arguments.base_model)
    model, processor = source.load_trained()
    if arguments.data:
        options, target = filled(ReadOptions, arguments), task_type(model).file_target
        examples = read_examples(arguments.data, options, known_labels=model_labels(model), target=target)
        tell(examples.notes)
        before = model_labels(model)
        forget_rows(model, examples.rows, processor, progress="Removing")
        report = f"Removed {counted(len(examples.rows))}."
        if emptied := sorted(set(before) - set(model_labels(model))):
            report += f" No rows are left of {quoted(emptied)}."
    else:
        for label in dict.fromkeys(arguments.label):
            retire_label(model, label)
        remains = (
            "The rows still shape the statistics; to remove them exactly, give them with --data."
            if source.is_ssfn
            else "Stored rows are deleted; what the rows taught the encoder stays in its weights."
        )
        report = f"Retired {quoted(arguments.label)}. {remains}"
    output.save(model, processor)
    print(f"{report}\nSaved to {output.path}, with {model.config.num_labels:,} labels.", file=results)
