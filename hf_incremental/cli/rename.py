"""`hf-incremental rename`."""

import argparse
from pathlib import Path
from typing import TextIO

from hf_incremental.checkpoint.save import save_checkpoint
from hf_incremental.cli.destination import check_output
from hf_incremental.cli.models import ModelSource
from hf_incremental.edit.labels import rename_label


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    output = Path(arguments.output)
    check_output(output, arguments.model)
    model, processor = ModelSource(arguments.model).load_trained()
    rename_label(model, arguments.label, arguments.to)
    save_checkpoint(model, processor, output)
    print(f"Renamed {arguments.label!r} to {arguments.to!r}, and saved to {output}", file=results)
