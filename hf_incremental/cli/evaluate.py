"""`hf-incremental evaluate`."""

import argparse
import json
from typing import TextIO

from hf_incremental.checkpoint.layout import STATE_ID
from hf_incremental.checkpoint.locate import find_state, learned_labels
from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli import gate
from hf_incremental.cli.data import read_rows
from hf_incremental.cli.summary import figure, tell
from hf_incremental.data.encoding import cut_note
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.evaluation.report.content import finite
from hf_incremental.tasks import task_type
from hf_incremental.types import Model


def run(arguments: argparse.Namespace, results: TextIO) -> int:
    gate.check_flags(arguments.baseline, arguments.max_drop)
    baseline = arguments.baseline and ModelSource(arguments.baseline, arguments.base_model)
    model, processor = ModelSource(arguments.model, arguments.base_model).load_trained()
    task = task_type(model)
    names = task.names
    dataset, collator = read_rows(arguments.data, arguments, model, processor, names if task.has_labels else [])
    rows = task_type(model, collator).encode(dataset, processor)
    tell(cut_note(rows.inputs.cut))
    predictions, known = task.fast_predictions(rows, not arguments.float32, "Evaluating"), set(names)
    metrics = task.measure(predictions, rows.targets)
    unknown = sum(not known.issuperset(task.labels_of(target)) for target in rows.targets)
    comparison = None
    if baseline:
        old_model, old_processor = baseline.load_trained()
        if _does(old_model) != _does(model):
            raise IncrementalError(
                f"The baseline does {_does(old_model)}, and the model {_does(model)}. Give --baseline an earlier "
                "model of the same task type."
            )
        old = _old_labels(baseline, old_model) if task.has_labels else []
        if not task.has_head:
            dataset, collator = read_rows(arguments.data, arguments, old_model, old_processor, [])
        old_rows = task_type(old_model, collator).encode(dataset, old_processor)
        if not task.has_head and task.contents(old_rows.inputs, ()) != task.contents(rows.inputs, ()):
            raise IncrementalError(
                "The baseline and the model cut --data into different tokens, so their losses cannot be compared. Give "
                "--baseline a model with the same tokenizer, and a --max-length that both can take."
            )
        earlier = task_type(old_model).fast_predictions(old_rows, not arguments.float32, "Evaluating the baseline")
        before = task.measure(earlier, old_rows.targets, old)
        comparison = gate.compare(before, task.measure(predictions, rows.targets, old), arguments.max_drop)
    if arguments.json:
        compared = {"comparison": comparison.as_json()} if comparison else {}
        print(json.dumps(finite(metrics) | {"rows_with_unknown_label": unknown} | compared), file=results)
    else:
        print(": ".join(figure(metrics)), file=results)
        if unknown:
            print(f"{unknown:,} of them have labels that the model lacks, and count as wrong.", file=results)
        if comparison:
            print(comparison, file=results)
    return comparison.status if comparison else 0


def _old_labels(baseline: ModelSource, model: Model) -> list[str]:
    """Outputs that never had rows must not count: learning them would hide a fall on the others."""
    try:
        return learned_labels(model, None if baseline.is_ssfn else find_state(model))
    except CheckpointError as error:
        cause = str(error).splitlines()[0]
        raise CheckpointError(
            f"{cause}\nOnly the baseline's state tells which of its labels it has learned. Give --baseline a whole "
            f"checkpoint, or remove {STATE_ID} from its configuration to count all of its labels."
        ) from None


def _does(model: Model) -> str:
    task = task_type(model)
    outputs = f" of {len(task.names)} numbers" if task.names and not task.has_labels else ""
    return f"{task.name}{outputs} from {model.main_input_name}"
