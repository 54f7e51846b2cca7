"""`hf-incremental evaluate`."""

import argparse
import json
from collections.abc import Sequence
from typing import Any, TextIO

from hf_incremental.checkpoint.locate import find_state, learned_labels
from hf_incremental.cli import gate
from hf_incremental.cli.arguments import filled
from hf_incremental.cli.models import ModelSource
from hf_incremental.cli.summary import figure, tell
from hf_incremental.errors import IncrementalError
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.metrics.scores import answers_of
from hf_incremental.rows import DatasetRows
from hf_incremental.rows.encoding import cut_note
from hf_incremental.rows.labels import model_labels
from hf_incremental.tasks import TaskType, task_type


def run(arguments: argparse.Namespace, results: TextIO) -> int:
    gate.check_flags(arguments.baseline, arguments.max_drop)
    baseline = arguments.baseline and ModelSource(arguments.baseline)
    model, processor = ModelSource(arguments.model).load_trained()
    kind, names, options = task_type(model), model_labels(model), filled(ReadOptions, arguments)
    examples = read_examples(
        arguments.data, options, known_labels=names, target=kind.file_target, default_split="test", training=False
    )
    rows = DatasetRows(examples.rows, model, processor)
    tell(examples.notes + cut_note(rows.cut))
    targets, known = kind.targets(rows, names), set(names)
    answers = answers_of(model, rows, progress="Evaluating")[0]
    figures = kind.measure(answers, targets)
    unknown = sum(not known.issuperset(kind.labels_of(target)) for target in targets)
    comparison = None
    if baseline:
        old_model, old_processor = baseline.load_trained()
        if _does(old_model) != _does(model):
            raise IncrementalError(
                f"The baseline does {_does(old_model)}, and the model {_does(model)}. Give --baseline an earlier "
                "model of the same task type."
            )
        # Outputs that never had rows must not count: learning them would hide a fall on the others.
        old = learned_labels(old_model, None if baseline.is_ssfn else find_state(old_model))
        old_rows = DatasetRows(examples.rows, old_model, old_processor)
        old_answers = answers_of(old_model, old_rows, progress="Evaluating the baseline")[0]
        before, after = (_with_old(kind, given, targets, old) for given in (old_answers, answers))
        comparison = gate.compare(before, after, arguments.max_drop)
    if arguments.json:
        compared = {"comparison": comparison.as_json()} if comparison else {}
        print(json.dumps(figures | {"rows_with_unknown_label": unknown} | compared), file=results)
    else:
        print(": ".join(figure(figures)), file=results)
        if unknown:
            print(f"{unknown:,} of them have labels that the model lacks, and count as wrong.", file=results)
        if comparison:
            print(comparison, file=results)
    return comparison.status if comparison else 0


def _does(model: Any) -> str:
    kind = task_type(model)
    outputs = f" of {len(model_labels(model))} numbers" if kind.flag == "regression" else ""
    return f"{kind.flag}{outputs} from {model.main_input_name}"


def _with_old(kind: TaskType, answers: Sequence[Any], targets: Sequence[Any], old: Sequence[str]) -> dict[str, Any]:
    """The figures of all rows, and with the prefix "old_" those of the rows that have only `old` labels."""
    learned = set(old)
    pairs = [pair for pair in zip(answers, targets, strict=True) if learned.issuperset(kind.labels_of(pair[1]))]
    apart = kind.measure([answer for answer, _ in pairs], [target for _, target in pairs]) if pairs else {}
    return kind.measure(answers, targets) | {f"old_{name}": value for name, value in apart.items()}
