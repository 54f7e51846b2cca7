"""How a task's entity types stand to those that the tagger has."""

import logging
from collections import Counter, defaultdict
from os.path import commonprefix

from hf_incremental.data.examples import Examples
from hf_incremental.data.sampling import shuffled
from hf_incremental.errors import DataError
from hf_incremental.strategies.context import TaskContext
from hf_incremental.tags import OUTSIDE, entity_type

SAMPLE_ROWS, MIN_WORDS = 128, 10
# A tagger misses many entities outside its own domain, so a name that also matches needs less.
SHARE, SHARE_IF_NAMED_ALIKE = 0.6, 0.3
SHARED_LETTERS = 3


def unprotected_types(context: TaskContext) -> set[str]:
    """Those that the model has learned, and of which neither the task nor a stored row has a tagged example."""
    stored = {tag for record in context.replayed if record["task"] for tag in record["label"] if tag}
    return set(map(entity_type, context.learned)).difference(
        OUTSIDE, map(entity_type, stored | context.examples.labels())
    )


def check_new_types(examples: Examples, context: TaskContext) -> None:
    """A second name for an old type would take all of its entities. A narrower type is a fair thing to teach."""
    old = set(map(entity_type, context.learned)).difference(OUTSIDE)
    if not old or context.config.trust_label_ids:
        return
    for new, found in sorted(_earlier_types(examples, old, context).items()):
        rival = max(sorted(old), key=found.__getitem__)
        share = found[rival] / found.total()
        seen = f"The model already tags {share:.0%} of the words of the new type {new!r} as {rival!r}."
        if share >= SHARE_IF_NAMED_ALIKE and _named_alike(new, rival):
            raise DataError(
                f"{seen} If they are one type, write it as {rival!r} in the rows. If they differ, set "
                "`trust_label_ids`."
            )
        if share >= SHARE and found.total() >= MIN_WORDS:
            logging.getLogger(__name__).warning(
                f"{seen} It will lose such entities to the new type. If they are one type, write it as {rival!r}."
            )


def _earlier_types(examples: Examples, old: set[str], context: TaskContext) -> dict[str, Counter[str]]:
    """For each new type, what the model now calls its words."""
    new = {tag for tag in examples.labels() if entity_type(tag) not in {*old, *OUTSIDE}}
    rows = [at for at in shuffled(len(examples)) if not new.isdisjoint(examples.targets[at])][:SAMPLE_ROWS]
    some, found = examples.only(rows), defaultdict[str, Counter[str]](Counter)
    for tags, earlier in zip(some.targets, some.predictions(context.inference) if rows else [], strict=True):
        for tag, ours in zip(tags, earlier, strict=True):
            if tag in new:
                found[entity_type(tag)][entity_type(ours)] += 1
    return found


def _named_alike(first: str, second: str) -> bool:
    names = [first.casefold(), second.casefold()]
    return names[0] == names[1] or len(commonprefix(names)) >= SHARED_LETTERS
