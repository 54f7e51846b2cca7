"""`hf-incremental export`."""

import argparse
from pathlib import Path
from typing import TextIO

from hf_incremental.checkpoint.publish import settled
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.summary import tell
from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, stream_inputs
from hf_incremental.serving.export import check_folder, export
from hf_incremental.serving.folder import GRAPH
from hf_incremental.serving.torch_runtime import TorchRuntime


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    check_folder(output := Path(arguments.output))
    source, rows = settled(arguments.model, lambda: TorchRuntime(arguments.model, arguments.base_model)), []
    if arguments.data:
        options = filled(ReadOptions, arguments)
        with stream_inputs(arguments.data, options, target=source.description.file_target) as stream:
            rows = [item for chunk in stream for item in chunk.inputs]
        tell(stream.notes)
        if not rows:
            raise DataError(f"{arguments.data} has no rows to compare the export on. Check the file and its columns.")
    agreement = export(source, output, arguments.int8, rows)
    precision, size = "int8" if arguments.int8 else "float32", (output / GRAPH).stat().st_size / 1e6
    rule = ", with its rejection rule" * (source.description.threshold is not None)
    print(f"Exported to {output} in {precision} ({size:,.1f} MB){rule}.\n{agreement}", file=results)
    if arguments.int8 and agreement.kind != "given":
        tell(["Such rows are close calls more often than most. To measure the agreement on your own, give --data."])
