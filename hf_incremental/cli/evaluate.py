"""`hf-incremental evaluate`."""

import argparse
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TextIO

import datasets

from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.cli import drift, gate
from hf_incremental.cli.comparison import Details
from hf_incremental.cli.data import in_chunks, read_labelled, read_rows
from hf_incremental.cli.summary import each_f1, figure, tell
from hf_incremental.data import Inference
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.evaluation.report.content import finite
from hf_incremental.evaluation.report.overview import as_figures
from hf_incremental.evaluation.report.text import label_lines
from hf_incremental.files.table import cut_note, quoted
from hf_incremental.serving.predictor import Predictor
from hf_incremental.serving.runtime import Description
from hf_incremental.serving.torch_runtime import TorchRuntime
from hf_incremental.state import former_names
from hf_incremental.tasks import TaskType, task_type, task_type_named


@dataclass
class Answers:
    task: TaskType
    predictions: list[Any]
    targets: list[Any]
    rejected: list[bool]
    """Empty without a rejection rule."""
    tokens: list[object]
    """A language model's rows."""

    def rename(self, names: dict[str, str]) -> None:
        for rows in (self.predictions, self.targets) if names else ():
            rows[:] = [self.task.renamed(row, names) for row in rows]


def run(arguments: argparse.Namespace, results: TextIO) -> int:
    gate.check_flags(arguments.baseline, arguments.max_drop, arguments.max_label_drop)
    if arguments.data is None and arguments.max_label_drop is not None:
        raise IncrementalError("--max-label-drop needs labelled rows. Name them with --data.")
    if arguments.data is None:
        alone = drift.without_data(arguments)
        print(json.dumps({"drift": alone.as_json()}) if arguments.json else alone, file=results)
        return alone.status
    model = Predictor(arguments.model, base_model=arguments.base_model)
    baseline = Predictor(arguments.baseline, base_model=arguments.base_model) if arguments.baseline else None
    description = model.runtime.description
    if baseline and _does(baseline.runtime.description) != _does(description):
        raise IncrementalError(
            f"The baseline does {_does(baseline.runtime.description)}, and the model {_does(description)}. Give "
            "--baseline an earlier model of the same task type."
        )
    if not description.labels and arguments.max_length is None:
        with suppress(CheckpointError):
            arguments.max_length = read_manifest(arguments.model)["settings"].get("max_length")
    rows = read_labelled(arguments, description) if description.labels else None
    found = _predicted(model, *rows) if rows else _scored(model, arguments)
    task, known = found.task, set(model.labels)
    if arguments.max_label_drop is not None and not task.has_labels:
        raise IncrementalError(f"A {description.task} model has no labels for --max-label-drop. Use --max-drop.")
    former = _former_names(arguments.model, model.labels) if task.has_labels else {}
    names = {old: now for old, now in former.items() if now}
    found.rename(names)
    by_label = task.by_label(found.predictions, found.targets) if task.has_labels else {}
    metrics = task.measure(found.predictions, found.targets) | _rejection(found)
    unknown = sum(not known.issuperset(task.labels_of(target)) for target in found.targets)
    comparison = details = drifted = None
    if baseline:
        # Outputs that never had rows must not count: learning them would hide a fall on the others.
        old = baseline.runtime.learned_labels() if task.has_labels else []
        if retired := [label for label in old if former.get(label, label) is None]:
            tell([f"The comparison leaves out the retired labels {quoted(retired, 5)}."])
        old = [names.get(label, label) for label in old if label not in retired]
        earlier = _predicted(baseline, *rows) if rows else _scored(baseline, arguments)
        earlier.rename(names)
        if earlier.tokens != found.tokens:
            raise IncrementalError(
                "The baseline and the model cut --data into different tokens, so their losses cannot be compared. Give "
                "--baseline a model with the same tokenizer, and a --max-length that both can take."
            )
        before, after = (task.measure(one.predictions, one.targets, old) for one in (earlier, found))
        comparison = gate.compare(before, after, arguments.max_drop)
        drifted = _drift(model, baseline, arguments.max_drop)
        if rows and task.has_labels:
            predictions = earlier.predictions, found.predictions
            details = Details.of(task, rows[0], found.targets, predictions, old, arguments.max_label_drop)
    status = max((one.status for one in (comparison, details, drifted) if one), default=0)
    if arguments.json:
        compared = {"comparison": comparison.as_json()} if comparison else {}
        if details:
            is_gated = arguments.max_drop is not None or arguments.max_label_drop is not None
            compared["comparison"] |= details.as_json() | {"passed": not status if is_gated else None}
        compared |= {"labels": as_figures(by_label)} if by_label else {}
        compared |= {"drift": drifted.as_json()} if drifted else {}
        print(json.dumps(finite(metrics) | {"rows_with_unknown_label": unknown} | compared), file=results)
    else:
        print(": ".join(figure(metrics)), file=results)
        if task.metric == "f1" and by_label:
            print(f"F1 of each: {each_f1(by_label)}", file=results)
        if unknown:
            print(f"{unknown:,} of them have labels that the model lacks, and count as wrong.", file=results)
        if found.rejected:
            rest = f", and the rest are {metrics['accepted_accuracy']:.2%} right" if not all(found.rejected) else ""
            print(f"`predict` would reject {metrics['rejected']:.2%} of them{rest}.", file=results)
        table = "\n".join(label_lines(by_label, "", "--json"))
        for part in filter(None, (table, details, comparison)):
            print(f"\n{part}" if table else part, file=results)
        if drifted:
            print(f"\n{drifted}", file=results)
    return status


def _former_names(name: str, labels: Sequence[str]) -> dict[str, str | None]:
    """None are known of a stock model or an export."""
    try:
        return former_names(read_manifest(name)["edits"], list(labels))
    except CheckpointError:
        return {}


def _drift(model: Predictor, baseline: Predictor, max_drop: float | None) -> drift.DriftComparison | None:
    """A chat model that has collapsed may well do better on --data."""
    old, new = baseline.runtime, model.runtime
    if not (isinstance(old, TorchRuntime) and isinstance(new, TorchRuntime)):
        return None
    if not old.task.chats(Inference(old.model), old.processor):
        return None
    answers = drift.baseline_of(old.model, old.processor, max_drop)
    return drift.compared(answers, new.model, new.processor, max_drop) if answers else None


def _predicted(model: Predictor, items: datasets.Dataset, labels: list[Any]) -> Answers:
    """A rejected row counts with its best label, so that calibration changes no model's score."""
    description = model.runtime.description
    task = task_type_named(description.task)(None)
    targets, rejects = task.file_targets(labels, model.labels), description.threshold is not None
    rows = [row for chunk in in_chunks(items, "Evaluating") for row in model(chunk, top_k=1 if rejects else None)]
    tell(cut_note(sum("truncated" in row for row in rows)))
    predictions = [row["top_k"][0]["label"] if rejects else row["label"] for row in rows]
    return Answers(task, predictions, targets, [row["rejected"] for row in rows if rejects], [])


def _scored(model: Predictor, arguments: argparse.Namespace) -> Answers:
    """For a model without a head, whose measure is a loss."""
    runtime = model.runtime
    assert isinstance(runtime, TorchRuntime)
    dataset, collator = read_rows(arguments.data, arguments, runtime.model, runtime.processor, [])
    task = task_type(runtime.model, collator)
    rows = task.encode(dataset, runtime.processor)
    tell(cut_note(rows.inputs.cut))
    predictions = rows.predictions(Inference(runtime.model, shows_progress=True), "Evaluating")
    return Answers(task, predictions, rows.targets, [], list(task.contents(rows.inputs, ())))


def _rejection(found: Answers) -> dict[str, float]:
    if not found.rejected:
        return {}
    rows = zip(found.predictions, found.targets, found.rejected, strict=True)
    hits = [ours == target for ours, target, rejected in rows if not rejected]
    return {"rejected": fmean(found.rejected), "accepted_accuracy": fmean(hits) if hits else math.nan}


def _does(model: Description) -> str:
    outputs = f" of {len(model.labels)} numbers" if model.labels and not task_type_named(model.task).has_labels else ""
    return f"{model.task}{outputs} from {model.modality}"
