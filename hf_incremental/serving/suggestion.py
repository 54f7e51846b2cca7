"""Choose the rows that are most worth labelling, and group the rejected ones."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer

from hf_incremental.files.table import Item
from hf_incremental.serving.decoders import Classifier
from hf_incremental.serving.explanation import unit_rows
from hf_incremental.serving.runtime import Array

# So many of the least certain rows are considered for each that is chosen.
CANDIDATES = 5
# Grouping compares all pairs of rows.
MAX_GROUPED, MIN_GROUP = 4000, 5
# The mean cosine, about the mean of all rows, from which two groups are one.
GROUP_SIMILARITY = 0.4
NAME_WORDS = 3
_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Suggestions:
    """Rows are positions in the inputs."""

    rows: list[int]
    """Those to label: one of each of the largest groups, and then the least certain first."""
    groups: dict[str, list[int]]
    """Rejected rows that are alike, under their typical words. The largest group and its most typical row lead."""


def suggest(decoder: Classifier, items: Sequence[Item], count: int) -> Suggestions:
    def features(rows: Sequence[int]) -> Array:
        """Computed again, since those of all rows might not fit in memory."""
        return np.array(decoder.runtime.run([items[row] for row in rows]).features)

    margins, rejected, centre = list[float](), list[bool](), np.zeros(1, np.float32)
    for start in range(0, len(items), _CHUNK_ROWS):
        outputs = decoder.runtime.run(items[start : start + _CHUNK_ROWS])
        margins += decoder.margins(np.array(outputs.logits)).tolist()
        rejected += decoder.rejected(outputs)
        centre = centre + np.sum(outputs.features, 0) / len(items)
    groups: dict[str, list[int]] = {}
    if sum(rejected) >= MIN_GROUP:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(rejected))[:MAX_GROUPED].tolist()
        found = [[rows[at] for at in group] for group in similar_groups(features(rows) - centre)]
        groups = dict(zip(_names([[items[row].get("text", "") for row in one] for one in found]), found, strict=True))
    chosen = [group[0] for group in groups.values()][: (count + 1) // 2]
    # Of rows with the same text, one is enough.
    distinct = {_identity(items[row], row): row for row in [*np.argsort(margins, kind="stable").tolist(), *chosen]}
    candidates = [row for row in distinct.values() if row not in chosen][: CANDIDATES * (count - len(chosen))]
    if candidates:
        chosen += [candidates[at] for at in spread_out(features(candidates), count - len(chosen))]
    return Suggestions(chosen, groups)


def spread_out(features: Array, count: int) -> list[int]:
    """The first row of each of `count` k-means clusters, so that no two of them teach the same."""
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        clusters = KMeans(min(count, len(features)), n_init=1, random_state=0).fit_predict(unit_rows(features))
    firsts = sorted(np.unique(clusters, return_index=True)[1].tolist())
    # Rows with equal features leave clusters empty.
    return list(dict.fromkeys([*firsts, *range(len(features))]))[:count]


def similar_groups(features: Array) -> list[list[int]]:
    rows = unit_rows(features)
    linkage = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=1 - GROUP_SIMILARITY
    )
    clusters = linkage.fit_predict(1 - rows @ rows.T)
    groups = sorted((np.flatnonzero(clusters == one) for one in np.unique(clusters)), key=len, reverse=True)
    return [one[np.argsort(-rows[one] @ rows[one].mean(0))].tolist() for one in groups if len(one) >= MIN_GROUP]


def _names(groups: Sequence[Sequence[str]]) -> list[str]:
    """A number, and the words that set a group's texts apart."""
    texts, vectorizer = [" ".join(group) for group in groups], TfidfVectorizer(stop_words="english")
    words = [list[str]() for _ in groups]
    if any(map(vectorizer.build_analyzer(), texts)):
        weights, vocabulary = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
        words = [vocabulary[row.indices[np.argsort(-row.data)[:NAME_WORDS]]].tolist() for row in weights]
    return [" ".join([f"#{number}", *own]) for number, own in enumerate(words, 1)]


def _identity(item: Item, row: int) -> object:
    return (item["text"], item.get("text_pair")) if "text" in item else row
