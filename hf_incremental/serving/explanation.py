"""Why a classifier gave a label: the words that it rests on, and the stored examples that are most like the row."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from hf_incremental.files.spans import WORD
from hf_incremental.files.table import Item
from hf_incremental.serving.prediction import Example, Word
from hf_incremental.serving.runtime import Array, Runtime, StoredExample

WORDS, EXAMPLES = 5, 3
# Each part costs a pass of the model, so a longer text is cut into phrases.
MAX_PARTS = 48


def important_words(runtime: Runtime, item: Item, label: int, log_odds: Callable[[Array, int], Array]) -> list[Word]:
    """Occlusion: those whose removal lowers the label's log-odds most."""
    parts, variants = [], [item]
    for key in item.keys() & {"text", "text_pair"}:
        text = item[key]
        spans = [match.span() for match in WORD.finditer(text) if match[0][0].isalnum()]
        spans = spans[: runtime.description.max_tokens]
        for first, after in pairwise(np.linspace(0, len(spans), min(len(spans), MAX_PARTS) + 1, dtype=int)):
            start, end = spans[first][0], spans[after - 1][1]
            if rest := f"{text[:start].rstrip()} {text[end:].lstrip()}".strip():
                parts.append(text[start:end])
                variants.append(item | {key: rest})
    if not parts:
        return []
    whole, *without = log_odds(np.array(runtime.run(variants).logits), label).tolist()
    found = [Word(word=part, weight=whole - one) for part, one in zip(parts, without, strict=True) if one < whole]
    return sorted(found, key=lambda word: -word["weight"])[:WORDS]


def nearest_examples(stored: Sequence[StoredExample], features: Array) -> list[list[Example]]:
    """For each row of `features`, by their cosine."""
    if not stored:
        return [[] for _ in features]
    similarities = unit_rows(features) @ unit_rows(np.array([one.features for one in stored])).T
    return [
        [
            Example(text=stored[at].text, label=stored[at].label, task=stored[at].task, similarity=float(row[at]))
            for at in np.argsort(-row)[:EXAMPLES]
        ]
        for row in similarities
    ]


def unit_rows(values: Array) -> Array:
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12)
