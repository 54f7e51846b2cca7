"""`hf-incremental evaluate`."""

import argparse
import json
from typing import Any, TextIO

from hf_incremental.checkpoint.layout import STATE_ID
from hf_incremental.checkpoint.locate import find_state, learned_labels
from hf_incremental.cli import gate
from hf_incremental.cli.data import read_rows
from hf_incremental.cli.models import ModelSource
from hf_incremental.cli.summary import figure, tell
from hf_incremental.data.encoding import cut_note
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.evaluation.report.content import finite
from hf_incremental.tasks import Examples, RowTask, labelled, rows_of, task_type
from hf_incremental.tasks.reduced_precision import Answers


def run(arguments: argparse.Namespace, results: TextIO) -> int:
    gate.check_flags(arguments.baseline, arguments.max_drop)
    baseline = arguments.baseline and ModelSource(arguments.baseline, arguments.base_model)
    model, processor = ModelSource(arguments.model, arguments.base_model).load_trained()
    kind = task_type(model)
    names = kind.names(model)
    dataset, collator = read_rows(arguments.data, arguments, model, processor, names if kind.has_labels else [])
    rows = labelled(model, rows_of(model, dataset, processor, collator))
    tell(cut_note(getattr(rows.rows, "cut", 0)))
    outcomes, known = _outcomes(model, rows, arguments, "Evaluating"), set(names)
    metrics = kind.measure(outcomes, rows.targets)
    unknown = sum(not known.issuperset(kind.labels_of(target)) for target in rows.targets)
    comparison = None
    if baseline:
        old_model, old_processor = baseline.load_trained()
        if _does(old_model) != _does(model):
            raise IncrementalError(
                f"The baseline does {_does(old_model)}, and the model {_does(model)}. Give --baseline an earlier "
                "model of the same task type."
            )
        old = _old_labels(baseline, old_model) if kind.has_labels else []
        if kind.is_language:
            dataset, collator = read_rows(arguments.data, arguments, old_model, old_processor, [])
        old_rows = labelled(old_model, rows_of(old_model, dataset, old_processor, collator))
        if kind.is_language and _tokens(old_rows) != _tokens(rows):
            raise IncrementalError(
                "The baseline and the model cut --data into different tokens, so their losses cannot be compared. Give "
                "--baseline a model with the same tokenizer, and a --max-length that both can take."
            )
        earlier = _outcomes(old_model, old_rows, arguments, "Evaluating the baseline")
        before = kind.measure(earlier, old_rows.targets, old)
        comparison = gate.compare(before, kind.measure(outcomes, rows.targets, old), arguments.max_drop)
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


def _outcomes(model: Any, rows: Examples, arguments: argparse.Namespace, progress: str) -> list[Any]:
    if not isinstance(rows.kind, RowTask):
        return rows.outcomes(model, progress)
    return [answer for answer, _ in Answers(model, rows.kind, None, not arguments.float32)(rows.rows, progress)]


def _old_labels(baseline: ModelSource, model: Any) -> list[str]:
    """Outputs that never had rows must not count: learning them would hide a fall on the others."""
    try:
        return learned_labels(model, None if baseline.is_ssfn else find_state(model))
    except CheckpointError as error:
        cause = str(error).splitlines()[0]
        raise CheckpointError(
            f"{cause}\nOnly the baseline's state tells which of its labels it has learned. Give --baseline a whole "
            f"checkpoint, or remove {STATE_ID} from its configuration to count all of its labels."
        ) from None


def _tokens(rows: Examples) -> list[list[int]]:
    return [row["labels"].tolist() for row in rows.rows.unpadded(range(len(rows)))]


def _does(model: Any) -> str:
    kind = task_type(model)
    outputs = f" of {len(model_labels(model))} numbers" if kind.flag == "regression" else ""
    return f"{kind.flag}{outputs} from {model.main_input_name}"
