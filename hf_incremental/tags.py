"""From the tags of words to entities."""

import re
from collections.abc import Sequence

OUTSIDE = ("O", "LABEL_0")
"""The tag of words that are no entity, and what a model without names calls it."""
_PREFIX = re.compile(r"([BIESLU])-(.+)", re.DOTALL)


def entity_type(tag: str) -> str:
    return match[2] if (match := _PREFIX.fullmatch(tag)) else tag


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, first, last) of each entity, as conlleval reads them. A tag without a prefix stands alone."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, name = match.groups() if (match := _PREFIX.fullmatch(tag)) else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][0] == name:
            found[-1] = (name, found[-1][1], place)
        elif tag not in OUTSIDE:
            found.append((name, place, place))
        is_open = prefix in "BI"
    return set(found)
