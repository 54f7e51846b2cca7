"""`hf-incremental predict`."""

import argparse
import io
from typing import TextIO

from tqdm.auto import tqdm

from hf_incremental.cli.arguments import filled
from hf_incremental.cli.models import load_for_inference
from hf_incremental.cli.summary import tell
from hf_incremental.files import PredictionWriter, ReadOptions, stream_inputs
from hf_incremental.metrics.scores import best_labels
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.encoding import cut_note
from hf_incremental.rows.labels import model_labels


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    if isinstance(results, io.TextIOWrapper):
        results.reconfigure(encoding="utf-8")
    with stream_inputs(arguments.data, filled(ReadOptions, arguments)) as chunks:
        model, processor = load_for_inference(arguments.model)
        names, cut = model_labels(model), 0
        writer = PredictionWriter(results, chunks.columns)
        with tqdm(desc="Predicting", unit="row", leave=False, disable=results.isatty()) as bar:
            for chunk in chunks:
                if chunk.inputs:
                    rows = DatasetRows([{chunks.modality: value} for value in chunk.inputs], model, processor)
                    ids, scores = best_labels(model, rows)
                    writer.write(chunk, [names[index] for index in ids.tolist()], scores.tolist())
                    cut += rows.cut
                else:
                    writer.write(chunk, [])
                bar.update(len(chunk.cells))
    tell(chunks.notes + cut_note(cut))
