"""Which examples are stored: each label's budget, and the examples that compete for it."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_incremental.data.examples import Examples, FeaturesAndLosses
from hf_incremental.data.inputs import Record
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.ledger import Ledger, hashes
from hf_incremental.strategies.replay.selection import Candidates, Selection

# One in so many of a label's places may go to an example that is held out.
PLACES_PER_HELD_ROW = 5
MAX_CANDIDATES = 2**17


def still_valid(
    records: list[Record], new: Examples, withdrawn: Examples | None = None
) -> tuple[list[Record], list[Record]]:
    """The stored examples to replay, and those held out. Any that have come again, perhaps corrected, are left out."""
    now, gone = (set(one.inputs.identities) if one and records else set() for one in (new, withdrawn))
    pairs = [
        (key, old)
        for key, old in zip(new.from_records(records).inputs.identities, records, strict=True)
        if key not in gone
    ]
    # Examples that are labelled anew for other labels correct nothing.
    shown, task = new.labels(), new.task_type
    kept = [old for key, old in pairs if key not in now or not task.supersedes(shown, old.get("label", ()))]
    return [one for one in kept if not one["held_out"]], [one for one in kept if one["held_out"]]


def places(selection: Selection, examples: Examples, tasks: int) -> int:
    """For each label or, without labels, for each of so many tasks."""
    return selection.per_label if examples.task_type.has_labels else max(1, selection.per_label // tasks)


def to_hold_out(new: Examples, limit: int, one_in: int, seed: int, ledger: Ledger) -> list[int]:
    """The positions of at most `limit` examples of each label, and at most `one_in` of them. None is a known row."""
    groups, copies = _groups(new, new.targets, [0] * len(new)).tolist(), Counter(new.inputs.identities)
    room = {group: min(limit, size // one_in) for group, size in Counter(groups).items() if group >= 0}
    chosen, is_known = [], ledger.knows(hashes(new.inputs.identities))
    for position in shuffled(len(new), seed):
        # An example that has a twin would be trained on all the same.
        if room.get(groups[position]) and copies[new.inputs.identities[position]] == 1 and not is_known[position]:
            room[groups[position]] -= 1
            chosen.append(position)
    return sorted(chosen)


def keep(
    selection: Selection,
    examples: Examples,
    found: FeaturesAndLosses,
    stored: tuple[list[Record], list[Record]],
    task: int,
    trim: bool = True,
) -> tuple[list[Record], list[Record]]:
    """The examples to replay from now on, and those held out. `stored` has both so far, and `examples` are new ones
    followed by the replayed. Without `trim`, labels that have no new examples keep all of theirs."""
    replayed, held = stored
    fresh = len(examples) - len(replayed)
    tasks = [task] * fresh + [record["task"] for record in replayed + held]
    targets = examples.targets + [record.get("label") for record in held]
    # With more tasks than places, tasks share them.
    groups = _groups(examples, targets, [one % selection.per_label for one in tasks])
    groups, held_groups = groups[: len(examples)], groups[len(examples) :].tolist()
    selection = copy.copy(selection)
    selection.per_label = places(selection, examples, len({*groups.tolist(), *held_groups}))
    held, taken = _trimmed(held, held_groups, selection.per_label // PLACES_PER_HELD_ROW)

    weights = torch.cat([torch.ones(fresh), torch.tensor([record["weight"] for record in replayed])])
    is_guess = torch.tensor(tasks[: len(examples)]) == 0
    competes = (torch.arange(len(examples)) < fresh) | (is_guess & is_guess[fresh:].all() & selection.appends)
    if not selection.appends:
        competes = torch.isin(groups, groups[competes]) | (trim or not examples.task_type.has_labels)
    # What the model has labelled itself only fills the places that are left.
    labelled = (groups + 1).bincount((~is_guess).float())[groups + 1]
    is_spare = is_guess & (labelled > selection.per_label / 2) & examples.task_type.has_labels
    contest = _capped((competes & ~is_spare & (groups >= 0)).nonzero()[:, 0], groups, fresh)
    candidates = Candidates(found.features, examples.task_type.errors(found.losses), groups, weights)
    won = contest[selection.select(candidates[contest], taken)] if len(contest) else contest
    kept = torch.cat([won, (~competes).nonzero()[:, 0]]).sort()[0]
    # A stored example without a label is in the group −1.
    bins = groups[kept] + 1
    shares = (groups + 1).bincount(weights)[bins] / bins.bincount()[bins]
    chosen = zip(kept.tolist(), examples.records(kept.tolist()), shares.tolist(), strict=True)
    return [record | {"task": tasks[position], "weight": share} for position, record, share in chosen], held


def _trimmed(held: list[Record], groups: list[int], limit: int) -> tuple[list[Record], Counter[int]]:
    """Tasks take turns at each group's places. Also returns how many places are then taken."""
    turn = turns(zip(groups, (record["task"] for record in held), strict=True))
    taken, kept = Counter[int](), []
    for index in sorted(range(len(turn)), key=turn.__getitem__):
        if groups[index] >= 0 and taken[groups[index]] < limit:
            taken[groups[index]] += 1
            kept.append(index)
    return [held[index] for index in sorted(kept)], taken


def _capped(contest: Tensor, groups: Tensor, fresh: int) -> Tensor:
    """Of very many new examples, a sample of each group's competes."""
    if len(contest) <= MAX_CANDIDATES:
        return contest
    sizes = groups[contest].bincount()
    chance = MAX_CANDIDATES / sizes.count_nonzero() / sizes[groups[contest]]
    return contest[(torch.rand(len(contest), generator=torch.Generator().manual_seed(0)) < chance) | (contest >= fresh)]


def _groups(examples: Examples, targets: Sequence[Any], tasks: Sequence[int]) -> Tensor:
    """The id of each target's rarest label, or −1 if it has none. Without labels, the task is the group."""
    if not examples.task_type.has_labels:
        return torch.tensor(tasks, dtype=torch.long)
    ids = {name: index for index, name in enumerate(examples.names)}
    labels = [[ids[label] for label in examples.task_type.labels_of(target)] for target in targets]
    counts = Counter(label for row in labels for label in row)
    return torch.tensor([min(row, key=lambda id: (counts[id], id), default=-1) for row in labels], dtype=torch.long)
