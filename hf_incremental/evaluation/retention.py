"""How well old and new tasks do, before and after a task, on rows that were not trained on."""

import logging
from collections.abc import Sequence
from functools import reduce
from typing import Any

from hf_incremental.checkpoint.locate import learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.data import Inputs
from hf_incremental.data.inputs import Record
from hf_incremental.data.sampling import turns
from hf_incremental.data.streams import content_of
from hf_incremental.errors import IncrementalError
from hf_incremental.evaluation.held_out import HeldOutSet
from hf_incremental.evaluation.history import UNMEASURED
from hf_incremental.evaluation.transfer import SET_ASIDE
from hf_incremental.strategies.replay.buffer import ReplayBuffer, beside
from hf_incremental.tasks import Examples
from hf_incremental.trainer.setting import Setting

logger = logging.getLogger(__name__)
EVALUATION = "evaluation rows"
# About so many of the rows set aside are scored, unless a limit on forgetting is stated.
MEASURED_ROWS = 512


def _some_of(held: list[Record]) -> list[Record]:
    """Tasks take turns, so that each has rows, and a task's rows are among those that it had before."""
    if len(held) <= MEASURED_ROWS:
        return held
    # By content, since the rows stand in the order of the user's file, and that is often the labels'.
    order = sorted(range(len(held)), key=lambda at: content_of(held[at]))
    ranks = dict(zip(order, turns(held[at]["task"] for at in order), strict=True))
    last = sorted(ranks.values())[:MEASURED_ROWS][-1]
    return [record for position, record in enumerate(held) if ranks[position] <= last]


class Retention:
    """Create it before the task changes the model. `probe` is what the accuracy matrix is measured on."""

    def __init__(
        self,
        model: Any,
        state: State | None,
        training: Examples,
        evaluation: Sequence[Inputs],
        setting: Setting,
        buffer: ReplayBuffer | None = None,
        has_old: bool = False,
    ) -> None:
        kind, history = training.kind, state.tasks if state else []
        self._model, self._kind, self._setting, self.number = model, kind, setting, len(history) + 1
        self._old = learned_labels(model, state) if kind.has_labels else []
        self._has_old = has_old or bool(state)
        if kind.has_labels and (limit := setting.config.max_forgetting or 0) >= 1:
            raise IncrementalError(
                f"`max_forgetting` is a fraction, and {limit:g} allows all. For two points, give 0.02."
            )
        self._left_out = 0
        self._evaluated = self._from_evaluation(training, evaluation, buffer or ReplayBuffer(), history)
        self.probe = self._evaluated if self._evaluated and self._evaluated.groups else None
        if (
            buffer
            and buffer.held
            and not (self.probe and (self.probe.has_older_than(self.number) or not self._has_old))
        ):
            held = buffer.held if setting.config.max_forgetting is not None else _some_of(buffer.held)
            self.probe = HeldOutSet.by_task(SET_ASIDE, beside(training, held), [record["task"] for record in held])
        for probe in self._probes() if self._has_old and not setting.preparing else ():
            probe.before = self._outcomes(probe)
        if setting.config.max_forgetting is not None and self._has_old and not self.sees_old_rows:
            logger.warning(f"`max_forgetting` cannot be checked. {UNMEASURED}")

    @property
    def sees_old_rows(self) -> bool:
        return bool(self.probe and self.probe.has_older_than(self.number))

    def _from_evaluation(
        self, training: Examples, parts: Sequence[Inputs], buffer: ReplayBuffer, history: Sequence[dict[str, Any]]
    ) -> HeldOutSet | None:
        if not parts:
            return None
        kind, names = training.kind, training.names
        rows = reduce(Examples.then, (Examples(kind, part, kind.targets(part, names), names) for part in parts))
        trained = {*training.rows.identities, *beside(training, buffer.replayed).rows.identities}
        fair = [position for position, key in enumerate(rows.rows.identities) if key not in trained]
        self._left_out = len(rows) - len(fair)
        if not fair:
            logger.warning("All evaluation rows are also trained on, so the task's own figures leave them out.")
        # Labels that are still to be learned are not scored.
        known = {*self._old, *training.labels()}
        rows.targets = [kind.within(target, known) for target in rows.targets]
        rows = rows.only([position for position in fair if rows.targets[position] is not None])
        taught = {task: entry["labels_added"] for task, entry in enumerate(history, 1)}
        listed = {label for labels in taught.values() for label in labels}
        unlisted = [label for label in self._old if label not in listed]
        taught[self.number] = list(known.difference(self._old))
        taught[self.number if self._setting.preparing else 0] = unlisted
        return HeldOutSet.by_label(EVALUATION, rows, taught) if len(rows) else None

    def _probes(self) -> list[HeldOutSet]:
        return list({id(probe): probe for probe in (self._evaluated, self.probe) if probe}.values())

    def _outcomes(self, probe: HeldOutSet) -> list[Any]:
        with self._setting.autocast():
            return probe.rows.outcomes(self._model, self._setting.progress("Measuring"))

    def result(self, state: State) -> dict[str, Any]:
        """The entries of the task's record."""
        after = {id(probe): self._outcomes(probe) for probe in self._probes()}
        learned = learned_labels(self._model, state) if self._kind.has_labels else []
        old = set(self._old) if state.tasks or not self._setting.preparing else set()
        record: dict[str, Any] = {"labels_added": [label for label in learned if label not in old], "evaluation": {}}
        if self._evaluated:
            record["evaluation"] = self._figures(self._evaluated, after[id(self._evaluated)])
        if self._left_out:
            record["evaluation"]["trained_rows_left_out"] = self._left_out
        if self.probe:
            record["retention"] = self._matrix_row(self.probe, after[id(self.probe)])
        if self._has_old and not self._setting.preparing:
            measured = self.probe.forgotten(after[id(self.probe)], self.number) if self.probe else None
            limit = self._setting.config.max_forgetting
            held = None if measured is None or limit is None else measured <= limit + 1e-12
            record["forgetting"] = {"measured": measured, "limit": limit, "held": held}
        return record

    def _figures(self, probe: HeldOutSet, outcomes: list[Any]) -> dict[str, Any]:
        kind, targets = self._kind, probe.rows.targets
        figures = kind.measure(outcomes, targets, self._old)
        name = f"old_{kind.figure}" if kind.has_labels else kind.figure
        if probe.before and name in figures:
            figures[f"{name}_before"] = kind.measure(probe.before, targets, self._old)[name]
        return figures

    def _matrix_row(self, probe: HeldOutSet, outcomes: list[Any]) -> dict[str, Any]:
        scores = [
            {
                "task": task,
                "rows": len(positions),
                "before": probe.score(probe.before, task) if probe.before else None,
                "after": probe.score(outcomes, task),
            }
            for task, (positions, _) in probe.groups.items()
        ]
        row = {"source": probe.source, "measure": self._kind.figure, "scores": scores}
        if probe.before and self._kind.figure == "accuracy":
            row["worst_labels"] = probe.worst_labels(outcomes, set(self._old))
        return row
