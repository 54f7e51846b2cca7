"""`hf-incremental forget`."""

import argparse
from typing import TextIO

from hf_incremental.architecture import is_ssfn
from hf_incremental.checkpoint.models import load_checkpoint
from hf_incremental.cli.data import read_inputs
from hf_incremental.cli.destination import Destination
from hf_incremental.cli.summary import counted
from hf_incremental.data.labels import model_labels
from hf_incremental.edit.labels import retire_label
from hf_incremental.edit.sums import forget_rows
from hf_incremental.files.table import quoted


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    output = Destination(arguments)
    model, processor = load_checkpoint(arguments.model, arguments.base_model)
    if arguments.data:
        rows, before = read_inputs(arguments, model), model_labels(model)
        removed = forget_rows(model, rows, processor, progress="Removing", note=arguments.note)
        report = f"Removed {counted(removed)}."
        if removed < len(rows):
            report += f" The model has not learned the others of the {len(rows):,}, or has forgotten them before."
        if emptied := sorted(set(before) - set(model_labels(model))):
            report += f" No rows are left of {quoted(emptied)}."
    else:
        for label in dict.fromkeys(arguments.label):
            retire_label(model, label, arguments.note)
        remains = (
            "Any rows that are left still shape the statistics; to remove them exactly, give them with --data."
            if is_ssfn(model)
            else "Stored rows are deleted; what the rows taught the encoder stays in its weights."
        )
        report = f"Retired {quoted(arguments.label)}. {remains}"
    output.save(model, processor)
    print(f"{report}\nSaved to {output.path}, with {model.config.num_labels:,} labels.", file=results)
