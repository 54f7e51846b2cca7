"""The release gate: a model against its baseline, on the baseline's labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.evaluation.report.content import finite
from hf_incremental.evaluation.transfer import main_measure

FAILED = 1
_NAMES = {"f1": "F1 on the baseline's labels", "accuracy": "Accuracy on the baseline's labels", "loss": "Loss"}
# 0.92 − 0.90 is above 0.02 in floating point. One row in a billion is still more than this.
_ROUNDING = 1e-12


def exceeds(drop: float, limit: float) -> bool:
    return not drop <= limit + _ROUNDING


@dataclass(frozen=True)
class Comparison:
    measure: str
    rows: int | None
    baseline: float
    model: float
    max_drop: float | None

    @property
    def drop(self) -> float:
        """The fall of a score, or the rise of a loss as a fraction of the baseline's."""
        if self.measure != "loss":
            return self.baseline - self.model
        return self.model / self.baseline - 1 if self.baseline else self.model and math.inf

    @property
    def passed(self) -> bool | None:
        """None without a limit. A figure that is not a number fails."""
        return None if self.max_drop is None else not exceeds(self.drop, self.max_drop)

    @property
    def status(self) -> int:
        return FAILED if self.passed is False else 0

    def as_json(self) -> dict[str, Any]:
        names = ("measure", "rows", "baseline", "model", "drop", "max_drop", "passed")
        return finite({name: getattr(self, name) for name in names})

    def __str__(self) -> str:
        is_loss = self.measure == "loss"
        style, unit, worse, better = (".4g", "%", "rise", "fall") if is_loss else (".2%", " points", "fall", "rise")
        change = f"a {better if self.drop < 0 else worse} of {100 * abs(self.drop):.4g}{unit}"
        text = (
            f"{_NAMES[self.measure]}: {self.model:{style}}{f' on {self.rows:,} rows' if self.rows else ''}, "
            f"against the baseline's {self.baseline:{style}} ({change if self.drop else 'no change'})"
        )
        if self.max_drop is None:
            return text
        limit = f"--max-drop {self.max_drop:g} allows a {worse} of {100 * self.max_drop:g}{unit}"
        return f"{text}\n{'Passed' if self.passed else 'Failed'}: {limit}."


def check_flags(baseline: str | None, max_drop: float | None, max_label_drop: float | None = None) -> None:
    """For use before any model is loaded."""
    if baseline is not None and not baseline.strip():
        raise IncrementalError("--baseline is empty. Give it the folder or Hub id of the earlier model.")
    for flag, limit in (("--max-drop", max_drop), ("--max-label-drop", max_label_drop)):
        if limit is not None and baseline is None:
            raise IncrementalError(f"{flag} needs an earlier model to compare with. Name it with --baseline.")
    if max_label_drop is not None and not 0 <= max_label_drop < 1:
        raise IncrementalError(
            f"Expected --max-label-drop to be a fraction below 1, such as 0.1, but got {max_label_drop}."
        )
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise IncrementalError(f"Expected --max-drop to be a fraction of 0 or more, such as 0.02, but got {max_drop}.")


def compare(baseline: Mapping[str, Any], model: Mapping[str, Any], max_drop: float | None) -> Comparison:
    """Both sets of figures are from the same rows, with the baseline's labels as the old ones."""
    measure = main_measure(baseline)
    if measure is None or measure != main_measure(model):
        raise IncrementalError(
            f"The baseline is measured by {measure}, and the model by {main_measure(model)}. Give --baseline an "
            "earlier model of the same task type."
        )
    group = "" if measure == "loss" else "old_"
    key = group + measure
    if key not in baseline or key not in model:
        raise DataError(
            "No row of --data has a label that the baseline has learned, so nothing can be compared. Add rows of the "
            "old labels, spelled as the baseline spells them."
        )
    if not math.isfinite(baseline[key]):
        raise IncrementalError(f"The baseline's {measure} is {baseline[key]}. Give --baseline a model that works.")
    if group and max_drop is not None and max_drop >= 1:
        raise IncrementalError(
            f"No model could fail --max-drop {max_drop:g}. It is a fraction: for a fall of two points, give 0.02."
        )
    return Comparison(measure, model.get(f"{group}rows"), baseline[key], model[key], max_drop)
