"""The stored rows."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import datasets
import torch

from hf_incremental.data import StoredInputs
from hf_incremental.data.collation import Collator
from hf_incremental.data.inputs import Record
from hf_incremental.data.padding import split
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.data.stored import table_of
from hf_incremental.files.table import quoted
from hf_incremental.strategies.replay.candidates import FeaturesAndLosses, groups_of, read
from hf_incremental.strategies.replay.default_mix import CoreAndBorder
from hf_incremental.strategies.replay.selection import Candidates, Selection
from hf_incremental.tasks import Examples, labelled, rows_of

# One in so many of a label's places may go to a row that is set aside.
PLACES_PER_HELD_ROW = 5
MAX_CANDIDATES = 2**17


class ReplayBuffer:
    """Rows of earlier tasks, chosen by `selection`. Where rows have no labels, its `per_label` is the total.

    `rows` is a `datasets.Dataset` with each row's `label`, its `task`, the number of rows that it stands for
    (`weight`), and the model's inputs without padding, or an image's or a recording's bytes. A row that is `held_out`
    only measures what is forgotten, and is never trained on.
    """

    def __init__(self, selection: Selection | None = None, rows: datasets.Dataset | None = None) -> None:
        self.selection = selection or CoreAndBorder()
        records = [] if rows is None else rows.to_list()
        self.replayed = [record for record in records if not record["held_out"]]
        self.held = [record for record in records if record["held_out"]]
        self.resting: list[Record] = []
        """Rows that sit out the present task."""

    @property
    def rows(self) -> datasets.Dataset:
        return table_of(self.replayed + self.resting + self.held)

    def __len__(self) -> int:
        return len(self.replayed) + len(self.resting) + len(self.held)

    def update(
        self, model: Any, dataset: Any, processing_class: Any = None, data_collator: Collator | None = None
    ) -> None:
        """Store some of the rows that `model` has just learned."""
        rows = self._joined(model, dataset, processing_class, data_collator)
        task = 1 + max((record["task"] for record in self.replayed), default=0)
        self.keep(rows, read(model, rows), task)

    def mix(
        self, model: Any, dataset: Any, processing_class: Any = None, data_collator: Collator | None = None
    ) -> torch.utils.data.Dataset[dict[str, Any]]:
        """New and stored rows as one tokenized data set with the model's label ids, for a stock `Trainer`."""
        return _Mixed(self._joined(model, dataset, processing_class, data_collator))

    def _joined(self, model: Any, dataset: Any, processor: Any, collator: Collator | None) -> Examples:
        new = labelled(model, rows_of(model, dataset, processor, collator), strict=True)
        self.give_way(new)
        return new.then(beside(new, self.replayed))

    def give_way(self, new: Examples) -> None:
        """Drop the stored rows that have come again, perhaps with a corrected label."""
        if not len(self):
            return
        records, now = self.replayed + self.held, dict(zip(new.rows.identities, new.targets, strict=True))
        pairs = list(zip(beside(new, records).rows.identities, records, strict=True))
        moved = {old["label"] for key, old in pairs if isinstance(now.get(key), str) and now[key] != old["label"]}
        if moved:
            logging.getLogger(__name__).warning(
                f"Rows that were learned as {quoted(sorted(moved))} have come again under other labels. The old "
                "labels' statistics still count them: rename or retire a label that is no longer wanted."
            )
        # Rows that are labelled anew for other labels correct nothing.
        shown, exclusive = new.labels(), new.kind.figure != "f1"
        kept = [
            record
            for key, record in pairs
            if key not in now or not (exclusive or shown.issuperset(new.kind.labels_of(record["label"])))
        ]
        self.replayed = [record for record in kept if not record["held_out"]]
        self.held = [record for record in kept if record["held_out"]]

    def rest_all_but(self, count: int, labels: set[str], seed: int) -> None:
        """Keep `count` rows of one label each in play, evenly over the labels, so that a task's cost does not follow
        the history. All rows stay in play that must compete for places: those of `labels`, and those over budget."""
        sizes = Counter(record["label"] for record in self.replayed + self.held)
        free = {label for label, size in sizes.items() if label not in labels and size <= self.selection.per_label}
        order = [at for at in shuffled(len(self.replayed), seed) if self.replayed[at]["label"] in free]
        turn = dict(zip(order, turns(self.replayed[at]["label"] for at in order), strict=True))
        resting = set(sorted(order, key=turn.__getitem__)[count:])
        self.resting = [record for at, record in enumerate(self.replayed) if at in resting]
        self.replayed = [record for at, record in enumerate(self.replayed) if at not in resting]

    def places(self, has_labels: bool, tasks: int) -> int:
        """For each label or, without labels, for each of so many tasks."""
        return self.selection.per_label if has_labels else max(1, self.selection.per_label // tasks)

    def to_set_aside(self, new: Examples, one_in: int, seed: int) -> list[int]:
        """The positions of new rows to keep out of training, at most `one_in` of each label's."""
        if self.selection.appends:
            return []
        tasks = 1 + len({record["task"] for record in self.replayed})
        limit = self.places(new.kind.has_labels, tasks) // PLACES_PER_HELD_ROW
        order = shuffled(len(new), seed)
        groups, copies = groups_of(new, new.targets, [0] * len(new)).tolist(), Counter(new.rows.identities)
        room = {group: min(limit, size // one_in) for group, size in Counter(groups).items() if group >= 0}
        chosen = []
        for position in order:
            # A row that has a twin would be trained on all the same.
            if room.get(groups[position]) and copies[new.rows.identities[position]] == 1:
                room[groups[position]] -= 1
                chosen.append(position)
        return sorted(chosen)

    def keep(self, rows: Examples, reading: FeaturesAndLosses, task: int, trim: bool = True) -> None:
        """Choose among `rows`, which are new ones followed by the replayed. Without `trim`, labels that have no new
        rows keep all of theirs."""
        fresh, stored, has_labels = len(rows) - len(self.replayed), self.replayed + self.held, rows.kind.has_labels
        tasks = [task] * fresh + [record["task"] for record in stored]
        targets = rows.targets + [record.get("label") for record in self.held]
        # With more tasks than places, tasks share them.
        groups = groups_of(rows, targets, [one % self.selection.per_label for one in tasks])
        groups, held_groups = groups[: len(rows)], groups[len(rows) :].tolist()
        selection = copy.copy(self.selection)
        selection.per_label = self.places(has_labels, len({*groups.tolist(), *held_groups}))
        taken = self._trim_held(held_groups, selection.per_label // PLACES_PER_HELD_ROW)

        weights = torch.cat([torch.ones(fresh), torch.tensor([record["weight"] for record in self.replayed])])
        competes = torch.arange(len(rows)) < fresh
        if not selection.appends:
            competes = torch.isin(groups, groups[competes]) | (trim or not has_labels)
        contest = _capped((competes & (groups >= 0)).nonzero()[:, 0], groups, fresh)
        candidates = Candidates(reading.features, reading.errors, groups, weights)
        won = contest[selection.select(candidates[contest], taken)] if len(contest) else contest
        kept = torch.cat([won, (~competes).nonzero()[:, 0]]).sort()[0]
        shares = (groups + 1).bincount(weights)[groups[kept] + 1] / groups[kept].bincount()[groups[kept]]
        self.replayed = [
            record | {"task": tasks[position], "weight": share}
            for position, record, share in zip(
                kept.tolist(), records_of(rows, kept.tolist()), shares.tolist(), strict=True
            )
        ]

    def _trim_held(self, groups: list[int], limit: int) -> Counter[int]:
        """Tasks take turns at each group's places. Returns how many places are then taken."""
        turn = turns(zip(groups, (record["task"] for record in self.held), strict=True))
        taken, kept = Counter[int](), []
        for index in sorted(range(len(turn)), key=turn.__getitem__):
            if groups[index] >= 0 and taken[groups[index]] < limit:
                taken[groups[index]] += 1
                kept.append(index)
        self.held = [self.held[index] for index in sorted(kept)]
        return taken


def _capped(contest: torch.Tensor, groups: torch.Tensor, fresh: int) -> torch.Tensor:
    """Of very many new rows, a sample of each group's competes."""
    if len(contest) <= MAX_CANDIDATES:
        return contest
    sizes = groups[contest].bincount()
    chance = MAX_CANDIDATES / sizes.count_nonzero() / sizes[groups[contest]]
    return contest[(torch.rand(len(contest), generator=torch.Generator().manual_seed(0)) < chance) | (contest >= fresh)]


def records_of(rows: Examples, positions: Sequence[int], task: int = 0, held_out: bool = False) -> list[Record]:
    """Rows as they are stored."""
    notes = {"task": task, "weight": 1.0, "held_out": held_out}
    return [
        record | notes | ({} if rows.kind.is_language else {"label": rows.targets[position]})
        for position, record in zip(positions, rows.rows.records(positions), strict=True)
    ]


def beside(new: Examples, records: Sequence[Record]) -> Examples:
    """Stored rows, read the way that `new` is."""
    targets = [record.get("label", ()) for record in records]
    return Examples(new.kind, StoredInputs(records, new.rows), targets, new.names)


class _Mixed(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, rows: Examples) -> None:
        self._rows = rows
        # A collator wants the same keys in every row, and joining adds those that one side lacks.
        self._pattern = [0, len(rows) - 1]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> dict[str, Any]:
        batch = self._rows.batch([position, *self._pattern])
        labels = {} if self._rows.kind.flag in _LABELS_FOLLOW_TOKENS else {"labels": batch.pop("labels")[0]}
        return {key: value.tolist() for key, value in (split(batch)[0] | labels).items()}


_LABELS_FOLLOW_TOKENS = ("token-classification", "causal-lm", "masked-lm")
