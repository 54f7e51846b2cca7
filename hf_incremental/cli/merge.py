"""`hf-incremental merge`."""

import argparse
from typing import TextIO

from hf_incremental.checkpoint.models import ModelSource, load_checkpoint
from hf_incremental.cli.data import read_inputs
from hf_incremental.cli.destination import Destination
from hf_incremental.edit.sums import merge_models
from hf_incremental.errors import IncrementalError


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    if len(arguments.model) < 2:
        raise IncrementalError("Merging takes at least two models. Name them all after --model.")
    output = Destination(arguments)
    (model, processor), *others = map(load_checkpoint, arguments.model)
    base = ModelSource(arguments.base) if arguments.base else None
    # A bare encoder has learned no rows, so there is nothing to subtract.
    shared = load_checkpoint(arguments.base)[0] if base and (base.is_ssfn or base.has_head) else None
    rows = None if arguments.data is None else read_inputs(arguments, model)
    merge_models(model, [other for other, _ in others], shared, rows, processor, arguments.note)
    output.save(model, processor)
    print(
        f"Merged {len(others) + 1} models into one with {model.config.num_labels:,} labels, in {output.path}",
        file=results,
    )
