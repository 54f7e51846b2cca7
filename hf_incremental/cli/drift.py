"""`hf-incremental evaluate` for two chat models."""

import argparse
from dataclasses import dataclass
from typing import Any

from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.gate import FAILED
from hf_incremental.data import Inference
from hf_incremental.errors import IncrementalError
from hf_incremental.evaluation.drift import Baseline
from hf_incremental.evaluation.history import changed_answers
from hf_incremental.evaluation.report.text import drift_lines
from hf_incremental.tasks import task_type
from hf_incremental.types import Model, Processor


@dataclass(frozen=True)
class DriftComparison:
    drift: dict[str, Any]
    max_drop: float | None

    @property
    def passed(self) -> bool | None:
        return None if self.max_drop is None else bool(self.drift["changed"] <= self.max_drop)

    @property
    def status(self) -> int:
        return FAILED if self.passed is False else 0

    def as_json(self) -> dict[str, Any]:
        return self.drift | {"max_drop": self.max_drop, "passed": self.passed}

    def __str__(self) -> str:
        lines = [changed_answers(self.drift), "", *drift_lines(self.drift)]
        if self.max_drop is not None:
            allowed = f"--max-drop {self.max_drop:g} allows {100 * self.max_drop:g}% of the answers to change"
            lines += ["", f"{'Passed' if self.passed else 'Failed'}: {allowed}."]
        return "\n".join(lines)


def without_data(arguments: argparse.Namespace) -> DriftComparison:
    """One model is in memory at a time."""
    if not arguments.baseline:
        raise IncrementalError("Name the rows with --data, or a chat model's earlier version with --baseline.")
    old, new = (ModelSource(name, arguments.base_model) for name in (arguments.baseline, arguments.model))
    if not (answers := baseline_of(*old.load_trained(), arguments.max_drop)):
        raise IncrementalError(f"{old.name} is no chat model, so there is nothing to compare without --data.")
    return compared(answers, *new.load_trained(), arguments.max_drop)


def baseline_of(model: Model, processor: Processor, max_drop: float | None) -> Baseline | None:
    answers = task_type(model).drift_baseline(Inference(model, shows_progress=True), processor)
    if answers and (max_drop or 0) >= 1:
        raise IncrementalError(f"No model could fail --max-drop {max_drop:g}. It is a fraction: for a tenth, give 0.1.")
    return answers


def compared(answers: Baseline, model: Model, processor: Processor, max_drop: float | None) -> DriftComparison:
    has_tokens = answers.template.tokenizer.get_vocab().items() <= getattr(processor, "get_vocab", dict)().items()
    is_alike = model.config.is_encoder_decoder == (answers.answers[0].source is not None)
    if not (has_tokens and is_alike and task_type(model).decoder == "text"):
        raise IncrementalError("Drift is measured between two chat models with one tokenizer. Name another --baseline.")
    return DriftComparison(
        answers.drift(Inference(model, shows_progress=True), task_type(model).target_logits), max_drop
    )
