"""`hf-incremental rename`."""

import argparse
from typing import TextIO

from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.destination import Destination
from hf_incremental.edit.labels import rename_label


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    output = Destination(arguments)
    model, processor = ModelSource(arguments.model, arguments.base_model).load_trained()
    rename_label(model, arguments.label, arguments.to)
    output.save(model, processor)
    print(f"Renamed {arguments.label!r} to {arguments.to!r}, and saved to {output.path}", file=results)
