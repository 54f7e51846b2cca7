"""A tagger's words: where they lie in a text, their logits however many they are, and their entities."""

import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from hf_incremental.files.spans import WORD
from hf_incremental.files.table import Item
from hf_incremental.serving.prediction import Span
from hf_incremental.serving.runtime import Array, Runtime
from hf_incremental.tags import entities

SPACED = re.compile(r"\S+")
# Of the words in a window, this share at a cut end is only context, and is tagged in the next window.
_CONTEXT = 1 / 8


class Words(NamedTuple):
    text: str
    words: list[str]
    offsets: list[tuple[int, int]]


def located_words(item: Item, split_punctuation: bool) -> Words:
    """Words that are given as a list stay as they are, and their text has a space between them."""
    if words := item.get("tokens"):
        text, offsets, start = " ".join(words), [], 0
        for word in words:
            offsets.append((start, start + len(word)))
            start += len(word) + 1
    else:
        text = item["text"]
        offsets = [match.span() for match in (WORD if split_punctuation else SPACED).finditer(text)]
    return Words(text, [unicodedata.normalize("NFC", text[start:end]) for start, end in offsets], offsets)


def word_logits(runtime: Runtime, sentences: Sequence[Sequence[str]]) -> list[dict[int, Array]]:
    """The logits of each word's first token, by the word's position. Long sentences go in overlapping windows."""
    found: list[dict[int, Array]] = [{} for _ in sentences]
    most = runtime.description.max_tokens or max(map(len, sentences))
    # For each unfinished sentence: where its window starts, and its first word that has no logits yet.
    waiting = {row: (0, 0) for row, words in enumerate(sentences) if words}
    while waiting:
        windows = [sentences[row][start : start + most] for row, (start, _) in waiting.items()]
        outputs, current, waiting = runtime.run([{"tokens": list(words)} for words in windows]), waiting, {}
        for at, (row, (start, first)) in enumerate(current.items()):
            tokens = {word: token for token, word in reversed([*enumerate(outputs.word_ids[at])]) if word is not None}
            seen = max(tokens, default=0) + 1 if outputs.truncated[at] else len(windows[at])
            end, context = start + seen, int(seen * _CONTEXT)
            if end < len(sentences[row]):
                end = max(end - context, first)
                # If the context alone filled this window, the next goes without any.
                waiting[row] = (end - context if end > first else end, end)
            kept = (word for word in sorted(tokens) if first <= start + word < end)
            found[row].update((start + word, outputs.logits[at][tokens[word]]) for word in kept)
    return found


def spans_of(words: Words, tags: Sequence[str], scores: Sequence[float]) -> list[Span]:
    """An entity's score is the mean of its words'."""
    found = []
    for label, first, last in sorted(entities(tags), key=lambda entity: entity[1]):
        start, end, score = words.offsets[first][0], words.offsets[last][1], fmean(scores[first : last + 1])
        found.append(Span(text=words.text[start:end], label=label, start=start, end=end, score=score))
    return found
