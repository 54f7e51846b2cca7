"""Examples that were not trained on, by the task that they belong to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_incremental.data.examples import Examples
from hf_incremental.evaluation.uncertainty import paired_margin

WORST_LABELS = 10
CONFUSIONS = 3


@dataclass
class HeldOutSet:
    source: str
    examples: Examples
    groups: dict[int, tuple[list[int], set[str]]]
    """For each task, the positions of its rows and the labels that they are scored on."""
    before: list[Any] = field(default_factory=list)
    """Each example's prediction before this task, if the model knew anything then."""

    @classmethod
    def by_label(cls, source: str, examples: Examples, taught: Mapping[int, Collection[str]]) -> HeldOutSet:
        """A row belongs to each task that first taught one of its labels."""
        no_task = examples.task_type.background
        task_of = {label: task for task, labels in taught.items() for label in labels if label not in no_task}
        members = defaultdict(list)
        for position, target in enumerate(examples.targets):
            for task in {task_of[label] for label in examples.task_type.labels_of(target) if label in task_of}:
                members[task].append(position)
        # F1 also counts what is found wrongly in other rows.
        everything = list(range(len(examples))) if examples.task_type.metric == "f1" else None
        return cls(
            source, examples, {task: (everything or members[task], set(taught[task])) for task in sorted(members)}
        )

    @classmethod
    def by_task(cls, source: str, examples: Examples, tasks: Sequence[int]) -> HeldOutSet:
        """A task's rows are only known to be complete for the labels that occur in them."""
        members = {task: [at for at, own in enumerate(tasks) if own == task] for task in sorted(set(tasks))}
        return cls(source, examples, {task: (found, examples.only(found).labels()) for task, found in members.items()})

    def has_older_than(self, task: int) -> bool:
        return any(own < task for own in self.groups)

    def apart(self, task: int) -> tuple[HeldOutSet, HeldOutSet]:
        """The rows of earlier tasks, and those of this one."""
        parts = []
        for wanted in ([own for own in self.groups if own < task], [own for own in self.groups if own == task]):
            positions = sorted({position for own in wanted for position in self.groups[own][0]})
            place = {position: index for index, position in enumerate(positions)}
            groups = {own: ([place[at] for at in self.groups[own][0]], self.groups[own][1]) for own in wanted}
            before = [self.before[position] for position in positions] if self.before else []
            parts.append(HeldOutSet(self.source, self.examples.only(positions), groups, before))
        return parts[0], parts[1]

    def score(self, predictions: Sequence[Any], task: int) -> float:
        positions, labels = self.groups[task]
        return self.examples.task_type.score(
            [predictions[at] for at in positions], [self.examples.targets[at] for at in positions], labels
        )

    def forgotten(self, predictions: Sequence[Any], before_task: int | None = None) -> float | None:
        """Over the earlier tasks' rows: the fall of the score, or the rise of the loss as a fraction of what it was."""
        sizes = {task: len(rows) for task, (rows, _) in self.groups.items() if not before_task or task < before_task}
        if not (sizes and self.before):
            return None
        before, after = (
            sum(size * self.score(found, task) for task, size in sizes.items()) / sum(sizes.values())
            for found in (self.before, predictions)
        )
        if self.examples.task_type.metric != "loss":
            return before - after
        targets = [self.examples.targets[at] for task in sizes for at in self.groups[task][0]]
        scale = self.examples.task_type.loss_scale(before, targets)
        return (after - before) / scale if scale > 0 else None

    def margin(self, predictions: Sequence[Any], before_task: int) -> float:
        """The uncertainty of a classifier's `forgotten`."""
        rows = [at for task, (positions, _) in self.groups.items() if task < before_task for at in positions]
        hits = Counter(
            (self.before[at] == self.examples.targets[at], predictions[at] == self.examples.targets[at]) for at in rows
        )
        return paired_margin(hits[True, False], hits[False, True], len(rows))

    def worst_labels(self, predictions: Sequence[Any], old: Collection[str]) -> list[dict[str, Any]]:
        """The old labels of a classifier that lost most, and the new labels that their rows now get."""
        pairs = defaultdict(list)
        for label, *pair in zip(self.examples.targets, self.before, predictions, strict=True):
            pairs[label].append(pair)
        found = [
            {
                "label": label,
                "rows": len(rows),
                "before": sum(before == label for before, _ in rows) / len(rows),
                "after": sum(after == label for _, after in rows) / len(rows),
                "confused_with": dict(Counter(after for _, after in rows if after not in old).most_common(CONFUSIONS)),
            }
            for label, rows in pairs.items()
            if label in old
        ]
        lost = [entry for entry in found if entry["after"] < entry["before"]]
        return sorted(lost, key=lambda entry: entry["after"] - entry["before"])[:WORST_LABELS]
