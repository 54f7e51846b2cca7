"""Average accuracy, backward transfer, forward transfer and forgetting, from a checkpoint's history.

The first three are equations 2 to 4 of Lopez-Paz and Ranzato (2017), and forgetting is equation 3 of Chaudhry et al.
(2018). Tasks count from 1, and task 0 is what a stock model knew before its first task.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import isfinite
from statistics import fmean
from typing import Any, NamedTuple

History = Sequence[Mapping[str, Any]]
EVALUATION = "evaluation rows"
HELD_OUT = "rows set aside"
"""The held-out set, as manifests name it."""
MEASURES = {"f1": "F1", "accuracy": "accuracy", "loss": "loss"}
"""Their names in a text. Of several, the first counts: most of a tagger's accuracy is on words that are no entity."""


class Score(NamedTuple):
    """One task's rows, scored before and after a task was learned."""

    before: float | None
    after: float
    rows: int
    source: str
    so_far: list[float] | None = None
    """Gains that stand for all up to this one, where the history has dropped the earlier scores."""


def main_measure(metrics: Mapping[str, Any]) -> str | None:
    """Which of an evaluation's metrics its task type is judged by."""
    return next((measure for measure in MEASURES if measure in metrics), None)


def measure_of(history: History) -> str | None:
    """What the latest measured task was scored by: "accuracy", "f1" or "loss"."""
    return next((entry["retention"]["measure"] for entry in reversed(history) if entry.get("retention")), None)


def recorded_scores(history: History) -> dict[int, dict[int, Score]]:
    """`scores[i][j]` is task j's score around the learning of task i. What was not measured has no key."""
    measure, found = measure_of(history), dict[int, dict[int, Score]]()
    for learned, entry in enumerate(history, 1):
        retention = entry.get("retention")
        if not retention or retention["measure"] != measure:
            continue
        for score in sorted(retention["scores"], key=lambda score: score["task"]):
            if (after := _number(score.get("after"))) is not None:
                one = Score(
                    _number(score.get("before")), after, score["rows"], retention["source"], score.get("so_far")
                )
                found.setdefault(learned, {})[score["task"]] = one
    return found


def accuracy_matrix(history: History) -> dict[int, dict[int, float]]:
    """`matrix[i][j]` is the score on task j after learning task i. What was not measured has no key."""
    return {i: {j: score.after for j, score in row.items()} for i, row in recorded_scores(history).items()}


def gains(history: History) -> dict[int, list[float]]:
    """For each earlier task, what it gained at each measurement since it was learned. A fall is negative.

    The evaluation rows may differ from one task to the next, so each gain is taken between two scores on the same
    rows. On unchanging rows they add up to R[T][j] − R[j][j]. A task with an unknown gain is left out.
    """
    scores, sign = recorded_scores(history), -1 if measure_of(history) == "loss" else 1
    prepared = {number for number, entry in enumerate(history, 1) if entry.get("prepared")}
    found = {}
    for task in scores.get(len(history), {}):
        column = {learned: row[task] for learned, row in scores.items() if task in row}
        if steps := _steps(task, column, prepared, sign):
            found[task] = steps
    return found


def fall(steps: Sequence[float]) -> float:
    """From the best earlier score: the worst sum of the latest steps."""
    return 0 - min(accumulate(reversed(steps)))


def earlier_score(entry: Mapping[str, Any], number: int) -> Score | None:
    """Over the rows of all tasks before task `number`, whose entry this is."""
    retention = entry.get("retention") or {"scores": []}
    if pooled := retention.get("earlier"):
        return Score(pooled["before"], pooled["after"], pooled["rows"], retention["source"])
    scores = [one for one in retention["scores"] if one["task"] < number and _number(one["after"]) is not None]
    if not sum(sizes := [one["rows"] for one in scores]):
        return None
    before, after = ([one[key] for one in scores] for key in ("before", "after"))
    # F1 scores every task on all the evaluation rows.
    rows = max(sizes) if retention["measure"] == "f1" and retention["source"] != HELD_OUT else sum(sizes)
    return Score(None if None in before else fmean(before, sizes), fmean(after, sizes), rows, retention["source"])


def transfer_metrics(history: History) -> dict[str, float]:
    """The metrics of the model as its last task left it, without those that its history cannot give.

    Positive transfer is good and positive forgetting is bad, also when the measure is a loss.
    """
    scores, measure = recorded_scores(history), measure_of(history)
    if len(history) not in scores:
        return {}
    metrics = {f"average_{measure}": fmean(score.after for score in scores[len(history)].values())}
    if changes := gains(history).values():
        metrics["backward_transfer"] = fmean(sum(steps) for steps in changes)
        metrics["forgetting"] = fmean(map(fall, changes))
    # The baseline is a model that has learned no label, and so scores 0. Its loss was never measured.
    if measure != "loss":
        first = 1 if 0 in scores.get(1, {}) else 2
        ahead = [row[task].before for task, row in scores.items() if task >= first and task in row]
        if known := [score for score in ahead if score is not None]:
            metrics["forward_transfer"] = fmean(known)
    return metrics


def _steps(task: int, column: Mapping[int, Score], prepared: set[int], sign: int) -> list[float]:
    """`prepare` changes no weight, so its entries neither gain anything nor leave a gap."""
    steps, reached, last = [], task, column.get(task)
    for learned, score in column.items():
        if learned <= task:
            continue
        adjacent = prepared.issuperset(range(reached + 1, learned))
        if score.so_far:
            steps = list(score.so_far)
        elif score.so_far is not None:
            return []
        elif adjacent and learned in prepared:
            steps.append(0.0)
        elif adjacent and score.before is not None:
            steps.append(sign * (score.after - score.before))
        elif last and last.source == score.source == HELD_OUT and last.rows == score.rows:
            # Only rows that the checkpoint stores are known to be the same across a gap.
            steps.append(sign * (score.after - last.after))
        else:
            return []
        reached, last = learned, score
    return steps


def _number(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
