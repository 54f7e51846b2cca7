"""`hf-incremental predict`."""

import argparse
import io
from numbers import Real
from typing import TextIO

from tqdm.auto import tqdm

from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.summary import tell
from hf_incremental.config import check_range
from hf_incremental.data import DatasetInputs
from hf_incremental.data.encoding import cut_note
from hf_incremental.files import PredictionWriter, ReadOptions, stream_inputs
from hf_incremental.tasks import task_type


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    if arguments.threshold is not None:
        check_range("--threshold", arguments.threshold, Real, 0, 1)
    if isinstance(results, io.TextIOWrapper):
        results.reconfigure(encoding="utf-8")
    model, processor = ModelSource(arguments.model, arguments.base_model).load_trained()
    answers = task_type(model).answerer(arguments.threshold, reduced_precision=not arguments.float32)
    with stream_inputs(arguments.data, filled(ReadOptions, arguments), target=task_type(model).file_target) as chunks:
        cut = 0
        writer = PredictionWriter(results, chunks.columns)
        with tqdm(desc="Predicting", unit="row", leave=False, disable=results.isatty()) as bar:
            for chunk in chunks:
                if chunk.inputs:
                    rows = DatasetInputs(chunk.inputs, model, processor)
                    writer.write(chunk, *zip(*answers(rows), strict=True))
                    cut += rows.cut
                else:
                    writer.write(chunk, [])
                bar.update(len(chunk.cells))
    tell(chunks.notes + cut_note(cut))
