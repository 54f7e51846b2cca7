"""Pairs of queries, whose targets follow from the intents that the data sets' authors gave each query."""

import random
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from protocol import read

Query = tuple[str, frozenset[str]]
Relation = Callable[[frozenset[str], frozenset[str]], float | str]
TEST_PAIRS = 1000
# A second query is the most alike of so many, so that pairs range from unrelated to equivalent.
CANDIDATES = (1, 10, 30, 200)


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    return len(first & second) / len(first | second)


def sameness(first: frozenset[str], second: frozenset[str]) -> str:
    return "same" if first == second else "different"


def entailment(first: frozenset[str], second: frozenset[str]) -> str:
    return "entailed" if second <= first else "related" if first & second else "unrelated"


SETS: dict[str, tuple[str, Relation]] = {
    "banking77-overlap": ("banking77", overlap),
    "banking77-same": ("banking77", sameness),
    "banking77-unseen": ("banking77", overlap),
    "nlupp-overlap": ("nlupp", overlap),
    "nlupp-entailment": ("nlupp", entailment),
}


def load(data: Path, name: str, rows: int, validation: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and test pairs, which share no query. Under "unseen" they share no intent either."""
    source, relation = SETS[name]
    train, test = _banking77(data, validation) if source == "banking77" else _nlupp(data)
    if name.endswith("unseen"):
        seen = set(sorted({tags for _, tags in train}, key=sorted)[::2])
        train, test = [one for one in train if one[1] in seen], [one for one in test if one[1] not in seen]
    return _pairs(train, relation, rows), _pairs(test, relation, TEST_PAIRS)


def _banking77(data: Path, validation: bool) -> tuple[list[Query], list[Query]]:
    """An intent stands for the words of its name."""
    train, test = (
        [(text, frozenset(label.lower().split("_"))) for text, label in rows.sample(frac=1, random_state=0).to_numpy()]
        for rows in read(data, "banking77")
    )
    return train[:3000], train[-1500:] if validation else test


def _nlupp(data: Path) -> tuple[list[Query], list[Query]]:
    rows = pd.read_json(data / "nlupp" / "banking.jsonl", lines=True).drop_duplicates("text")
    queries = [(text, frozenset(labels)) for text, labels in rows.sample(frac=1, random_state=0).to_numpy() if labels]
    return queries[700:], queries[:700]


def _pairs(queries: list[Query], relation: Relation, count: int) -> pd.DataFrame:
    chance, found = random.Random(0), {}
    while len(found) < count:
        (text, tags), *others = chance.sample(queries, 1 + chance.choice(CANDIDATES))
        other, its = max(others, key=lambda query: overlap(tags, query[1]))
        found[text, other] = relation(tags, its)
    return pd.DataFrame([(*pair, label) for pair, label in found.items()], columns=["text", "text_pair", "label"])
