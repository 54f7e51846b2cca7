"""How well old and new tasks do, before and after a task, on examples that were not trained on."""

import logging
from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any

from hf_incremental.config import IncrementalConfig
from hf_incremental.data import Inference
from hf_incremental.data.examples import Examples
from hf_incremental.data.inputs import Record
from hf_incremental.data.sampling import turns
from hf_incremental.data.streams import content_of
from hf_incremental.errors import IncrementalError
from hf_incremental.evaluation.held_out import HeldOutSet
from hf_incremental.evaluation.history import UNMEASURED
from hf_incremental.evaluation.transfer import EVALUATION, HELD_OUT, History
from hf_incremental.ledger import Ledger, hashes

logger = logging.getLogger(__name__)
# About so many held-out examples are scored, unless a limit on forgetting is stated.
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
    """`old` are the labels that the model has learned. Those that no task in the `history` taught count as task
    `owner`'s. `stored` has the replayed and the held-out examples."""

    def __init__(
        self,
        inference: Inference,
        config: IncrementalConfig,
        history: History,
        old: list[str],
        owner: int,
        has_old: bool,
        training: Examples,
        evaluation: Sequence[Examples],
        stored: tuple[list[Record], list[Record]],
        ledger: Ledger,
    ) -> None:
        self._inference, self._limit, self._has_old = inference, config.max_forgetting, has_old
        self._task, self._number, self._owner = training.task_type, len(history) + 1, owner
        self._old, self._left_out, self._has_before = old if self._task.has_labels else [], 0, False
        if self._task.metric != "loss" and (limit := self._limit or 0) >= 1:
            raise IncrementalError(
                f"`max_forgetting` is a fraction, and {limit:g} allows all. For two points, give 0.02."
            )
        self._evaluated = self._from_evaluation(training, evaluation, stored, history, ledger) if evaluation else None
        self.held_out_set = self._evaluated if self._evaluated and self._evaluated.groups else None
        """What the accuracy matrix is measured on."""
        if stored[1] and not (self._sees_old or (self.held_out_set and not has_old)):
            held = stored[1] if self._limit is not None else _some_of(stored[1])
            self.held_out_set = HeldOutSet.by_task(HELD_OUT, training.from_records(held), [one["task"] for one in held])

    def measure_before(self) -> None:
        """Call it before the task changes the model."""
        self._has_before = self._has_old
        for held in self._sets() if self._has_old else ():
            held.before = held.examples.predictions(self._inference, "Measuring forgetting")
        if self._limit is not None and self._has_old and not self._sees_old:
            logger.warning(f"`max_forgetting` cannot be checked. {UNMEASURED}")

    def result(self, learned: list[str]) -> dict[str, Any]:
        """The entries of the task's record. `learned` are the labels that the model now has."""
        after = {id(held): held.examples.predictions(self._inference, "Measuring forgetting") for held in self._sets()}
        old, held = set() if self._owner == self._number == 1 else set(self._old), self.held_out_set
        added = [label for label in learned if label not in old and self._task.has_labels]
        record: dict[str, Any] = {"labels_added": added, "evaluation": {}}
        if self._evaluated:
            record["evaluation"] = self._metrics(self._evaluated, after[id(self._evaluated)])
        if self._left_out:
            record["evaluation"]["trained_rows_left_out"] = self._left_out
        if (scored := self._evaluated or held) and self._task.has_labels:
            counts = self._task.by_label(after[id(scored)], scored.examples.targets)
            record["by_label"] = {label: list(one) for label, one in counts.items()}
        if held:
            record["retention"] = self._matrix_row(held, after[id(held)])
        if self._has_before:
            measured = held.forgotten(after[id(held)], self._number) if held else None
            if measured is not None and held is self._evaluated:
                # F1 over all old labels is not the mean of their tasks', and one figure should stand for both.
                found, name = record["evaluation"], f"old_{self._task.metric}"
                measured = found[f"{name}_before"] - found[name] if f"{name}_before" in found else measured
            kept = None if measured is None or self._limit is None else measured <= self._limit + 1e-12
            record["forgetting"] = {"measured": measured, "limit": self._limit, "held": kept}
            if held and measured is not None and self._task.metric == "accuracy" and self._task.has_labels:
                record["forgetting"]["margin"] = held.margin(after[id(held)], self._number)
        return record

    @property
    def _sees_old(self) -> bool:
        return bool(self.held_out_set and self.held_out_set.has_older_than(self._number))

    def _sets(self) -> list[HeldOutSet]:
        return list({id(held): held for held in (self._evaluated, self.held_out_set) if held}.values())

    def _from_evaluation(
        self,
        training: Examples,
        parts: Sequence[Examples],
        stored: tuple[list[Record], list[Record]],
        history: History,
        ledger: Ledger,
    ) -> HeldOutSet | None:
        examples = reduce(Examples.then, parts)
        replayed, held = (set(training.from_records(records).inputs.identities) for records in stored)
        trained, keys = {*training.inputs.identities, *replayed}, examples.inputs.identities
        trained |= set(compress(keys, ledger.knows(hashes(keys)))) - held
        fair = [position for position, key in enumerate(keys) if key not in trained]
        self._left_out = len(examples) - len(fair)
        if not fair:
            logger.warning("All evaluation rows are also trained on, so the task's own metrics leave them out.")
        # Labels that are still to be learned are not scored.
        known = {*self._old, *training.labels()}
        examples.targets = [self._task.within(target, known) for target in examples.targets]
        examples = examples.only([position for position in fair if examples.targets[position] is not None])
        taught = {task: entry["labels_added"] for task, entry in enumerate(history, 1)}
        listed = {label for labels in taught.values() for label in labels}
        taught[self._number] = list(known.difference(self._old))
        taught[self._owner] = [label for label in self._old if label not in listed]
        return HeldOutSet.by_label(EVALUATION, examples, taught) if len(examples) else None

    def _metrics(self, held: HeldOutSet, predictions: list[Any]) -> dict[str, Any]:
        task, targets = self._task, held.examples.targets
        metrics = task.measure(predictions, targets, self._old)
        name = f"old_{task.metric}" if task.has_labels else task.metric
        if held.before and name in metrics:
            metrics[f"{name}_before"] = task.measure(held.before, targets, self._old)[name]
        return metrics

    def _matrix_row(self, held: HeldOutSet, predictions: list[Any]) -> dict[str, Any]:
        scores = [
            {
                "task": task,
                "rows": len(positions),
                "before": held.score(held.before, task) if held.before else None,
                "after": held.score(predictions, task),
            }
            for task, (positions, _) in held.groups.items()
        ]
        row = {"source": held.source, "measure": self._task.metric, "scores": scores}
        if held.before and self._task.metric == "accuracy" and self._task.has_labels:
            row["worst_labels"] = held.worst_labels(predictions, set(self._old))
        return row
