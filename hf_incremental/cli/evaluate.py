"""`hf-incremental evaluate`."""

import argparse
import json
from typing import TextIO

from hf_incremental.cli.arguments import filled
from hf_incremental.cli.models import load_for_inference
from hf_incremental.cli.summary import tell
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.metrics.accuracy import OldAndNewAccuracy
from hf_incremental.metrics.scores import best_labels
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.encoding import cut_note
from hf_incremental.rows.labels import model_labels


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    model, processor = load_for_inference(arguments.model)
    names = model_labels(model)
    options = filled(ReadOptions, arguments)
    examples = read_examples(arguments.data, options, known_labels=names, default_split="test", training=False)
    rows = DatasetRows(examples.rows, model, processor)
    tell(examples.notes + cut_note(rows.cut))
    predictions = [names[index] for index in best_labels(model, rows, "Evaluating")[0].tolist()]
    found = OldAndNewAccuracy().compute(predictions=predictions, references=rows.labels, old_labels=names)
    figures = {
        "accuracy": found["accuracy"],
        "rows": found["rows"],
        "rows_with_unknown_label": found.get("new_rows", 0),
    }
    if arguments.json:
        print(json.dumps(figures), file=results)
        return
    print(f"Accuracy: {figures['accuracy']:.2%} on {figures['rows']:,} rows", file=results)
    if unknown := figures["rows_with_unknown_label"]:
        print(f"{unknown:,} of them have labels that the model lacks, and count as wrong.", file=results)
