"""`hf-incremental rename`."""

import argparse
from typing import TextIO

from hf_incremental.checkpoint.models import load_checkpoint
from hf_incremental.cli.destination import Destination
from hf_incremental.edit.labels import rename_label


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    output = Destination(arguments)
    model, processor = load_checkpoint(arguments.model, arguments.base_model)
    rename_label(model, arguments.label, arguments.to, arguments.merge, arguments.note)
    output.save(model, processor)
    done = f"Merged {arguments.label!r} into" if arguments.merge else f"Renamed {arguments.label!r} to"
    print(f"{done} {arguments.to!r}, and saved to {output.path}", file=results)
