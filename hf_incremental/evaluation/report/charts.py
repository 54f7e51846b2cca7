"""The geometry of the page's charts. Places are fractions of a chart's width and height."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from math import ceil, floor, isfinite
from typing import NamedTuple

from hf_incremental.evaluation.report.content import Report
from hf_incremental.evaluation.report.overview import Overall
from hf_incremental.evaluation.transfer import EVALUATION

# A narrower range would make a fall of one row look like a collapse.
LEAST_RANGE = 0.1
STEPS = 20


class Point(NamedTuple):
    x: float
    y: float


class Mark(NamedTuple):
    """A score, and a line to it from the score that the same rows had before the task."""

    learned: int
    score: float
    start: Point | None
    end: Point


@dataclass(frozen=True)
class Scale:
    """The range of a chart."""

    low: float
    high: float

    def __call__(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)


def scale_of(report: Report) -> Scale:
    rows = report.scores.items()
    scores = [score.after for _, row in rows for score in row.values()]
    scores += [one.before for i, row in rows for task, one in row.items() if task < i and one.before is not None]
    return _covering(scores, report.is_loss)


def _covering(scores: list[float], is_loss: bool) -> Scale:
    low, high = min(scores, default=0), max(scores, default=1)
    if is_loss:
        return Scale(low, max(high, low + (abs(low) or 1) * LEAST_RANGE))
    high = max(ceil(high * STEPS) / STEPS, LEAST_RANGE)
    return Scale(min(floor(low * STEPS) / STEPS, high - LEAST_RANGE), high)


def timeline(report: Report) -> tuple[Scale, list[tuple[Overall, Point]]]:
    """The overall scores on one kind of rows, by date. Where several share a day, they stand at equal steps."""
    found = [one for one in report.overall.values() if isfinite(one.score)]
    evaluated = [one for one in found if one.source == EVALUATION]
    found = evaluated if len(evaluated) > 1 else [one for one in found if one.source != EVALUATION]
    scale, places = _covering([one.score for one in found], report.is_loss), list(range(len(found)))
    with suppress(ValueError):
        days = [date.fromisoformat(one.date or "").toordinal() for one in found]
        places = days if days == sorted(set(days)) else places
    span = places[-1] - places[0] if places else 0
    points = (
        Point((at - places[0]) / span if span else 0.5, scale(one.score)) for at, one in zip(places, found, strict=True)
    )
    return scale, list(zip(found, points, strict=True))


def curves(report: Report, scale: Scale) -> dict[int, list[Mark]]:
    """Each measured task's scores, as later tasks were learned."""
    first, last = report.columns.start, len(report.history)

    def place(learned: int, score: float) -> Point:
        return Point((learned - first) / (last - first) if last > first else 0.5, scale(score))

    found: dict[int, list[Mark]] = {}
    for learned, row in report.scores.items():
        for task, one in row.items():
            start = place(learned - 1, one.before) if task < learned and one.before is not None else None
            found.setdefault(task, []).append(Mark(learned, one.after, start, place(learned, one.after)))
    return dict(sorted(found.items()))
