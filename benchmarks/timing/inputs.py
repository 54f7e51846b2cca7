"""The files that are learned and predicted."""

import random
import shutil
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import pandas as pd
from protocol import TASKS, read, split_labels, written

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_ENCODER = "microsoft/resnet-18"
LANGUAGE_MODEL = "distilbert/distilgpt2"
JOINED_QUERIES = 14


@dataclass(frozen=True)
class Update:
    """Old rows, the rows of the labels that are added, both together, and test rows of all labels."""

    name: str
    encoder: str
    old: Path
    new: Path
    everything: Path
    test: Path


@dataclass
class Inputs:
    data: Path
    folder: Path

    @cached_property
    def banking(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return read(self.data, "banking77")

    @cached_property
    def short(self) -> Update:
        return self._update("short", *self.banking, self._added(TASKS["banking77"]))

    @cached_property
    def long(self) -> Update:
        """Each text joins queries of one intent, to about 200 tokens."""
        train, test = (_joined(rows, count) for rows, count in zip(self.banking, (12, 4), strict=True))
        return self._update("long", train, test, self._added(TASKS["banking77"]))

    @cached_property
    def one_label(self) -> Update:
        (train, test), label = self.banking, self._added(TASKS["banking77"])[0]
        train = train.drop(train[train["label"] == label].index[10:])
        return self._update("one-label", train, test, [label])

    @cached_property
    def images(self) -> Update:
        source, parts = self.data / "eurosat", [self.folder / f"images-{part}" for part in ("old", "new")]
        added = split_labels((path.name for path in (source / "train").iterdir()), TASKS["eurosat"], 0)[-1]
        for label in (source / "train").iterdir():
            shutil.copytree(label, parts[label.name in added] / label.name, dirs_exist_ok=True)
        return Update("images", IMAGE_ENCODER, *parts, source / "train", source / "test")

    @cached_property
    def many_labels(self) -> Update:
        """Each of 2,000 labels is a pair of intents, and its texts join a short query of each."""
        pairs = random.Random(0).sample(list(combinations(sorted(set(self.banking[0]["label"])), 2)), 2000)
        train, test = (_paired(rows, pairs, count) for rows, count in zip(self.banking, (5, 1), strict=True))
        return self._update("many-labels", train, test, [" + ".join(pair) for pair in pairs[:20]])

    @cached_property
    def twenty_tasks(self) -> list[Path]:
        """Of 7 CLINC150 intents each."""
        train = read(self.data, "clinc150")[0]
        tasks = split_labels(train["label"], 21, 0)[:20]
        return [self.file(f"clinc-{at}", train[train["label"].isin(labels)]) for at, labels in enumerate(tasks)]

    def queries(self, count: int) -> Path:
        """Banking77's test rows, then its training rows, and then those again with their words shuffled."""
        rows, chance = pd.concat([part.sample(frac=1, random_state=0) for part in self.banking[::-1]]), random.Random(0)
        more = rows.sample(max(0, count - len(rows)), replace=True, random_state=0)
        more["text"] = [" ".join(chance.sample(words, len(words))) for words in more["text"].str.split()]
        return self.file(f"queries-{count}", pd.concat([rows, more])[:count])

    def file(self, name: str, rows: pd.DataFrame) -> Path:
        return written(rows, self.folder / name)

    def _added(self, tasks: int) -> list[str]:
        return split_labels(self.banking[0]["label"], tasks, 0)[-1]

    def _update(self, name: str, train: pd.DataFrame, test: pd.DataFrame, added: list[str]) -> Update:
        is_new = train["label"].isin(added)
        parts = {"old": train[~is_new], "new": train[is_new], "everything": train, "test": test}
        return Update(name, TEXT_ENCODER, *(self.file(f"{name}-{part}", rows) for part, rows in parts.items()))


def _joined(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    chance = random.Random(0)
    found = [
        (" ".join(chance.sample(list(texts), JOINED_QUERIES)), label)
        for label, texts in rows.groupby("label")["text"]
        for _ in range(count)
    ]
    return pd.DataFrame(found, columns=["text", "label"])


def _paired(rows: pd.DataFrame, pairs: list[tuple[str, str]], count: int) -> pd.DataFrame:
    chance = random.Random(0)
    texts = {label: sorted(own, key=len)[: len(own) // 2] for label, own in rows.groupby("label")["text"]}
    found = [
        (" ".join(chance.choice(texts[label]) for label in pair), " + ".join(pair))
        for pair in pairs
        for _ in range(count)
    ]
    return pd.DataFrame(found, columns=["text", "label"])
