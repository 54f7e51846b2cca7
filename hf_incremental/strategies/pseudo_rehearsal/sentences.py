"""Sentences full of the entities that a tagger knows, made without any of its old data.

Random words show which of them the tagger takes for each type. Those then replace words of the task's own sentences.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import groupby

import numpy as np

from hf_incremental.types import Processor

Tokens = list[int]
# Longer rows cost more, and hold no other kind of context.
LENGTH = 24
ENTITIES = 3
# Vocabularies list frequent words first. Their names come later, so the odds fall more slowly than by Zipf's law.
RANK_OFFSET, VOCABULARY = 2000, 50_000


def whole_words(tokenizer: Processor, own: Sequence[Tokens]) -> Tokens:
    """The tokens that start a word, and are spelled in the script of the `own` sentences."""
    used = sorted({token for row in own for token in row})
    scripts, special = _scripts("".join(filter(str.isalnum, tokenizer.decode(used)))), set(tokenizer.all_special_ids)
    tokens = [token for token in range(min(len(tokenizer), VOCABULARY)) if token not in special]
    # Tokenizers mark the start of a word in many ways, and all decode it as a space.
    before, texts = tokenizer.decode(used[:1]), tokenizer.batch_decode([[used[0], token] for token in tokens])
    endings = zip(tokens, (text.removeprefix(before) for text in texts), strict=True)
    return [token for token, text in endings if text[:1] == " " and _scripts(text[1:]) <= scripts] or used


def _scripts(text: str) -> set[str]:
    """A character's name starts with its script, as in "LATIN SMALL LETTER A"."""
    return {unicodedata.name(letter, "").partition(" ")[0] for letter in text}


def frame(tokenizer: Processor) -> tuple[Tokens, Tokens]:
    """The special tokens before and after a sentence."""
    found = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = found["input_ids"], found["special_tokens_mask"]
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]


def random_rows(words: Sequence[int], own: Sequence[Tokens], count: int, random: np.random.Generator) -> list[Tokens]:
    """Pieces of the `own` sentences, in which runs of tokens are drawn from the `words`."""
    odds = 1 / (np.arange(len(words)) + RANK_OFFSET)
    drawn = random.choice(words, (count, LENGTH), p=odds / odds.sum())
    is_drawn = (random.random((count, LENGTH // 3)) < 0.6).repeat(3, 1)
    parts = (piece(own, random) for _ in range(count))
    return [
        np.where(mask[: len(part)], row[: len(part)], part).tolist()
        for part, row, mask in zip(parts, drawn, is_drawn, strict=True)
    ]


def mentions(rows: Sequence[Tokens], types: Sequence[Sequence[str | None]]) -> dict[str, list[Tokens]]:
    """For each type, the runs of tokens that have it."""
    found = defaultdict(list)
    for row, own in zip(rows, types, strict=True):
        for name, run in groupby(zip(own, row, strict=True), lambda pair: pair[0]):
            if name is not None:
                found[name].append([token for _, token in run])
    return found


def with_mentions(
    found: dict[str, list[Tokens]],
    own: Sequence[Tokens],
    count: int,
    words: Container[int],
    random: np.random.Generator,
) -> list[Tokens]:
    """Pieces of the `own` sentences with mentions between their words. Each type is as frequent as any other."""
    pools, rows = list(found.values()), []
    for _ in range(count if pools else 0):
        row = piece(own, random)
        places = [at for at, token in enumerate(row[: LENGTH - ENTITIES]) if token in words]
        for at in sorted(random.permutation(places)[:ENTITIES].tolist(), reverse=True):
            pool = pools[random.integers(len(pools))]
            # Names of several words are rare by chance, so some are joined from two.
            parts = random.integers(len(pool), size=1 + (random.random() < 0.4))
            row[at : at + 1] = [token for part in parts for token in pool[part]]
        rows.append(row[:LENGTH])
    return rows


def piece(own: Sequence[Tokens], random: np.random.Generator) -> Tokens:
    row = own[int(random.integers(len(own)))]
    start = random.integers(max(1, len(row) - LENGTH + 1))
    return row[start : start + LENGTH]
