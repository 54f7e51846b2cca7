"""`hf-incremental evaluate`."""

import argparse
import json
from typing import TextIO

from hf_incremental.cli.arguments import filled
from hf_incremental.cli.models import ModelSource
from hf_incremental.cli.summary import figure, tell
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.metrics.scores import answers_of
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.encoding import cut_note
from hf_incremental.rows.labels import model_labels
from hf_incremental.tasks import task_type


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    model, processor = ModelSource(arguments.model).load_trained()
    kind, names, options = task_type(model), model_labels(model), filled(ReadOptions, arguments)
    examples = read_examples(
        arguments.data, options, known_labels=names, target=kind.file_target, default_split="test", training=False
    )
    rows = DatasetRows(examples.rows, model, processor)
    tell(examples.notes + cut_note(rows.cut))
    targets, known = kind.targets(rows, names), set(names)
    figures = kind.measure(answers_of(model, rows, progress="Evaluating")[0], targets)
    unknown = sum(not known.issuperset(kind.labels_of(target)) for target in targets)
    if arguments.json:
        print(json.dumps(figures | {"rows_with_unknown_label": unknown}), file=results)
        return
    print(": ".join(figure(figures)), file=results)
    if unknown:
        print(f"{unknown:,} of them have labels that the model lacks, and count as wrong.", file=results)
