"""What a task's rows hold that the model has not learned."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hf_incremental.config import IncrementalConfig
from hf_incremental.data.examples import Examples
from hf_incremental.data.objective import Objective
from hf_incremental.data.unlisted import recognised
from hf_incremental.errors import DataError
from hf_incremental.files.table import quoted
from hf_incremental.ledger import Entry, Ledger, hashes
from hf_incremental.state import State

logger = logging.getLogger(__name__)


@dataclass
class Changes:
    given: Examples
    """The user's data set, under the labels' present names."""
    earlier: Ledger
    positions: list[int]
    """Of the new rows and the corrected ones in `given`."""
    known_positions: list[int] = field(default_factory=list)
    withdrawn: list[Entry] = field(default_factory=list)
    """What was learned of the inputs at these positions in `new`, and no longer holds."""
    corrected: list[int] = field(default_factory=list)
    """Positions in `new`."""

    @classmethod
    def of(cls, examples: Examples, state: State | None, config: IncrementalConfig, again: bool = False) -> Changes:
        """With `again`, known rows take the place of their learned copies."""
        if state is None:
            return cls(examples, Ledger(), list(range(len(examples))))
        given = examples if config.restore_labels else replace(examples, targets=present_targets(examples, state))
        earlier = recognised(examples, given.targets, state) if state.ledger.unlisted else state.ledger
        if not (kept := [at for at, target in enumerate(given.targets) if target is not None]):
            raise DataError("All rows have retired labels. To bring those labels back, set `restore_labels`.")
        inputs, targets = hashes(given.inputs.identities)[kept], [given.targets[at] for at in kept]
        added, withdrawn = earlier.difference(inputs, targets, _Corrects(given.task_type, targets, earlier))
        known, corrected = np.delete(np.arange(len(kept)), added).tolist(), _corrected(inputs, added, withdrawn)
        if again or config.allow_repeat:
            withdrawn += [Entry(at, targets[at], 1, "") for at in known if again]
            added, known = list(range(len(kept))), []
        place = {at: index for index, at in enumerate(added)}
        withdrawn = [entry._replace(position=place[entry.position]) for entry in withdrawn]
        added, known = [kept[at] for at in added], [kept[at] for at in known]
        return cls(given, earlier, added, known, withdrawn, [place[at] for at in corrected])

    @cached_property
    def new(self) -> Examples:
        return self._at(self.positions)

    def known(self) -> Examples:
        return self._at(self.known_positions)

    def known_labels(self) -> set[str]:
        return {
            label for at in self.known_positions for label in self.given.task_type.labels_of(self.given.targets[at])
        }

    @cached_property
    def ledger(self) -> Ledger:
        """As it is after the task."""
        inputs, texts = hashes(self.new.inputs.identities), self.given.inputs.text_hashes
        texts = [texts[at] for at in self.positions] if texts else ()
        kept = self.earlier.minus(inputs, self.withdrawn) if self.withdrawn else self.earlier
        return kept.plus(inputs, self.new.targets, self.new.digest.digest, texts)

    def _at(self, positions: list[int]) -> Examples:
        self.given.inputs.load(positions)
        return self.given if len(positions) == len(self.given) else self.given.only(positions)

    def record(self) -> dict[str, Any]:
        """For the task's entry in the history."""
        known, corrected = len(self.known_positions), len(self.corrected)
        counts = {
            "rows_known": known,
            "rows_corrected": corrected,
            "rows_skipped": len(self.given) - known - len(self.new),
        }
        return {name: count for name, count in counts.items() if count}

    def remainders(self) -> dict[str, int]:
        """The rows that are left of each label which loses most of them to corrections."""
        if not self.corrected or self.earlier.unlisted:
            return {}
        lost, left = (label_rows(self.new, entries) for entries in (self.withdrawn, self.ledger.targets()))
        return {label: left[label] for label in sorted(lost) if left[label] <= lost[label]}


def copies_of(examples: Examples, entries: Sequence[Entry]) -> Examples:
    """One example for each learned copy, with the target that it was learned with."""
    each = [entry for entry in entries for _ in range(entry.copies)]
    return replace(examples.only([entry.position for entry in each]), targets=[entry.target for entry in each])


def label_rows(examples: Examples, entries: Sequence[Entry]) -> Counter[str]:
    counts = Counter[str]()
    for entry in entries:
        counts.update(dict.fromkeys(examples.task_type.labels_of(entry.target), entry.copies))
    return counts


def present_targets(examples: Examples, state: State, is_quiet: bool = False) -> list[Any]:
    """With each label under the name that it has now. A target whose one label is retired is None."""
    former = {name.strip().casefold(): now for name, now in state.former_names().items()}
    shown, task = examples.labels() if former else set(), examples.task_type
    stale = {
        name: former[key] for name in sorted(shown - set(state.labels)) if (key := name.strip().casefold()) in former
    }
    if not stale:
        return examples.targets
    advice = "To learn such labels as they are given, set `restore_labels`."
    if (names := {name: now for name, now in stale.items() if now}) and not is_quiet:
        logger.warning(f"Labels are read under their new names: {quoted(map(' → '.join, names.items()), 5)}. {advice}")
    if (retired := sorted(stale.keys() - names.keys())) and not is_quiet:
        logger.warning(f"The labels {quoted(retired, 5)} were retired, and are left out. {advice}")
    allowed = {*shown, *names.values()}.difference(retired)
    return [task.within(task.renamed(target, names), allowed) for target in examples.targets]


def _corrected(inputs: np.ndarray, added: list[int], withdrawn: list[Entry]) -> list[int]:
    """The added rows that take a withdrawn one's place. Further copies of their inputs are new."""
    identities, room, found = inputs.tolist(), Counter[int](), []
    for entry in withdrawn:
        room[identities[entry.position]] += entry.copies
    for position in added:
        if room[identities[position]] > 0:
            room[identities[position]] -= 1
            found.append(position)
    return found


class _Corrects:
    """Rows that are annotated anew for another set of labels correct nothing."""

    def __init__(self, task: Objective, targets: list[Any], ledger: Ledger) -> None:
        self._task, self._ledger = task, ledger
        self._shown = {label for target in targets for label in task.labels_of(target)}
        self._taught: dict[str, set[str]] = defaultdict(set)

    def __call__(self, entry: Entry) -> bool:
        if self._task.supersedes(self._shown, entry.target):
            return True
        for one in () if self._taught else self._ledger.targets():
            self._taught[one.task].update(self._task.labels_of(one.target))
        return not self._shown.isdisjoint(self._taught[entry.task].difference(self._task.background))
