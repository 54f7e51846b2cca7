"""The statistics of the examples before a task, as that task needs them."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_incremental.data.examples import Examples
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.context import TaskContext

# Under `rebuild_state`, so many of a file's known rows join the stored ones to give a label's statistics.
REBUILT_ROWS_PER_LABEL = 100


def earlier_statistics(
    context: TaskContext, stored: LabelStatistics, groups_of: Callable[[Examples], Tensor]
) -> LabelStatistics:
    """`stored` without what the task corrects. Empty ones are first rebuilt from any old examples at hand. Call it
    before the model is trained."""

    def features(examples: Examples) -> Tensor:
        return examples.features_and_losses(context.inference, "Computing features").features

    if not stored.counts.any() and len(old := _old_examples(context)):
        return stored.add(features(old), groups_of(old))
    if not (len(gone := context.withdrawn) and stored.counts.any()):
        return stored
    return stored.remove(features(gone), groups_of(gone))


def _old_examples(context: TaskContext) -> Examples:
    """The stored ones that still hold, and known ones that have come again."""
    if not context.previous:
        return context.examples.only([])
    records = [one for one in context.previous.replay or () if one["task"] and not one["held_out"]]
    held = context.examples.from_records(context.held_out).inputs.identities
    found = context.examples.from_records(records)
    found = found.then(context.changes.known()) if context.changes else found
    places = dict(zip(found.inputs.identities, range(len(found)), strict=True))
    for key in [*held, *context.withdrawn.inputs.identities]:
        places.pop(key, None)
    order = torch.tensor(list(places.values()), dtype=torch.long)[shuffled(len(places))].tolist()
    ranks = turns(tuple(context.task_type.labels_of(found.targets[at])) for at in order)
    return found.only([at for at, rank in zip(order, ranks, strict=True) if rank < REBUILT_ROWS_PER_LABEL])
