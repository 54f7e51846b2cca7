"""One tag for each word or token."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.labels import namer, require_labels
from hf_incremental.data.padding import IGNORED, spread
from hf_incremental.errors import DataError
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.f1 import Findings, f1, old_and_new_f1
from hf_incremental.tasks.tokens import token_losses

OUTSIDE = ("O", "LABEL_0")
"""The tag of words that are no entity, and what a model without names calls it."""
_PREFIX = re.compile(r"([BIESLU])-(.+)", re.DOTALL)


def entity_type(tag: str) -> str:
    return match[2] if (match := _PREFIX.fullmatch(tag)) else tag


def entities(tags: Sequence[str]) -> Findings:
    """(type, first, last) of each entity, as conlleval reads them. A tag without a prefix stands alone."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = match.groups() if (match := _PREFIX.fullmatch(tag)) else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], place)
        elif tag not in OUTSIDE:
            found.append((kind, place, place))
        is_open = prefix in "BI"
    return set(found)


class Tagging(TaskType):
    """A target has a name for each of a row's tokens, or None where the loss leaves one out."""

    flag = "token-classification"
    file_target = "tags"
    auto_class = "AutoModelForTokenClassification"
    figure = "f1"

    def targets(self, rows: DatasetInputs, names: Sequence[str]) -> list[Any]:
        name, starts, found = namer(names), rows.word_ids(), []
        for position, tags in enumerate(require_labels(rows)):
            wanted = rows.word_count(position) if starts else int(rows.lengths[position])
            if not isinstance(tags, list) or (wanted and len(tags) != wanted):
                raise DataError(
                    f"Row {position} has the tags {tags!r}. Expected a list of {wanted}, one for each token."
                )
            if not all(tag is None or isinstance(tag, str | int) for tag in tags):
                raise DataError(f"Row {position} has the tags {tags!r}. Expected names or integer ids.")
            named = [(name(tag) if tag >= 0 else None) if isinstance(tag, int) else tag for tag in tags]
            found.append([None if word is None else named[word] for word in starts[position]] if starts else named)
        return found

    def tensor(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Tensor:
        ids = {name: index for index, name in enumerate(names)}
        return spread(
            [torch.tensor([ids.get(tag, IGNORED) for tag in tags]).long() for tags in targets], batch, IGNORED
        )

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return token_losses(logits, labels)

    def outcomes(self, logits: Tensor, batch: Batch, names: Sequence[str]) -> list[Any]:
        return [[names[id] for id in ids.tolist()] for ids in unpadded(logits.argmax(-1), batch)]

    def measure(
        self, outcomes: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """F1 is over whole entities, and accuracy over words."""
        hits = [ours == tag for row in zip(outcomes, targets, strict=True) for ours, tag in _scored(*row)]
        types = None if old is None else set(map(entity_type, old))
        return {"accuracy": sum(hits) / max(1, len(hits))} | old_and_new_f1(*_entities(outcomes, targets), types)

    def score(self, outcomes: Sequence[Any], targets: Sequence[Any], labels: Collection[str]) -> float:
        return f1(*_entities(outcomes, targets), set(map(entity_type, labels)))

    def labels_of(self, target: Any) -> list[str]:
        return [tag for tag in dict.fromkeys(target) if tag is not None]

    def within(self, target: Any, known: Collection[str]) -> Any:
        return [tag if tag is None or tag in known else OUTSIDE[0] for tag in target]


def unpadded(values: Tensor, batch: Batch) -> tuple[Tensor, ...]:
    """Each row's values for its own tokens, on the CPU."""
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    return values[mask].cpu().split(mask.sum(1).tolist())


def _scored(outcome: Sequence[str], target: Sequence[str | None]) -> list[tuple[str, str]]:
    return [(ours, tag) for ours, tag in zip(outcome, target, strict=True) if tag is not None]


def _entities(outcomes: Sequence[Any], targets: Sequence[Any]) -> tuple[list[Findings], list[Findings]]:
    rows = [_scored(*row) for row in zip(outcomes, targets, strict=True)]
    return [entities([ours for ours, _ in row]) for row in rows], [entities([tag for _, tag in row]) for row in rows]
