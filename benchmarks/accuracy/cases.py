"""The data of each task type, as three tasks and a test set."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from protocol import read, split_labels

from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.tags import entity_type

TASKS = 3
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Data:
    tasks: list[pd.DataFrame]
    test: pd.DataFrame
    whole: pd.DataFrame | None = None
    """What the stock `Trainer` gets, where that is more than the tasks together."""

    @property
    def everything(self) -> pd.DataFrame:
        return pd.concat(self.tasks) if self.whole is None else self.whole


@dataclass(frozen=True)
class Case:
    task: str
    model: str
    data: Callable[[Path], Data]
    stock: tuple[tuple[float, int], ...]
    """The learning rates and epochs that the stock `Trainer` tries. Sequential fine-tuning takes the best."""
    methods: tuple[str, ...] = ("ssfn", "finetune")


def shuffled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sample(frac=1, random_state=0)


def by_label(train: pd.DataFrame, test: pd.DataFrame, count: int) -> Data:
    names = split_labels(train["label"], 1, 0)[0][:count]
    return Data([train[train["label"].isin(names[n::TASKS])] for n in range(TASKS)], test[test["label"].isin(names)])


def intents(data: Path) -> Data:
    train, test = read(data, "banking77")
    return by_label(shuffled(train).groupby("label").head(50), test, 24)


def _files(column: str, paths: list[Path], label: Callable[[Path], str]) -> pd.DataFrame:
    return pd.DataFrame(
        [{column: {"bytes": path.read_bytes(), "path": path.name}, "label": label(path)} for path in paths]
    )


def images(data: Path) -> Data:
    train, test = (
        _files("image", sorted((data / "eurosat" / split).glob("*/*")), lambda path: path.parent.name)
        for split in ("train", "test")
    )
    return by_label(shuffled(train).groupby("label").head(30), test, 9)


def digits(data: Path) -> Data:
    rows = shuffled(_files("audio", sorted((data / "spoken_digits").glob("*.wav")), lambda path: f"d{path.name[0]}"))
    return by_label(rows[:200], rows[200:], 9)


def nlupp(data: Path) -> Data:
    """Each task is tagged only for its own third of the labels."""
    rows = shuffled(pd.read_json(data / "nlupp" / "banking.jsonl", lines=True)).rename(columns={"labels": "label"})
    groups, parts = split_labels(rows["label"].explode().dropna(), TASKS, 0), [rows[n:1500:TASKS] for n in range(TASKS)]
    tasks = [
        part.assign(label=[[label for label in row if label in own] for row in part["label"]])
        for part, own in zip(parts, groups, strict=True)
    ]
    return Data(tasks, rows[1500:], rows[:1500])


def reviews(data: Path) -> pd.DataFrame:
    files = sorted((data / "sentiment").glob("*_labelled.txt"))
    lines = [(line, file.stem) for file in files for line in file.read_text(encoding="utf-8").split("\n") if line]
    rows = pd.DataFrame([(*line.rsplit("\t", 1), site) for line, site in lines], columns=["text", "label", "site"])
    return shuffled(rows.astype({"label": float}).drop_duplicates("text"))


def sentiment(data: Path) -> Data:
    rows = reviews(data)
    return Data(
        [part[:150].drop(columns="site") for _, part in rows[:2000].groupby("site")], rows[2000:][["text", "label"]]
    )


def entities(data: Path) -> Data:
    """Each task is tagged only for two of the six types. A sentence goes to the task of one of its entities, if any."""
    train, test = (
        pd.DataFrame(read_examples(str(data / "wnut17" / name), ReadOptions(), target="tags").rows.to_list())
        for name in ("train.conll", "test.conll")
    )
    types, chance = (
        split_labels({entity_type(tag) for row in train["label"] for tag in row} - {"O"}, TASKS, 0),
        random.Random(0),
    )
    fitting = ([own for own in types if set(own) & set(map(entity_type, row))] for row in train["label"])
    homes = [chance.choice(found or types) for found in fitting]
    parts = [train[[home == own for home in homes]] for own in types]
    tasks = [
        part.assign(label=[[tag if entity_type(tag) in own else "O" for tag in row] for row in part["label"]])
        for part, own in zip(parts, types, strict=True)
    ]
    return Data(tasks, test, train)


def wikitext(data: Path) -> list[str]:
    content = (data / "text" / "wikitext2_test.txt").read_text(encoding="utf-8").replace(" @-@ ", "-")
    found = re.findall(r"(?<= \. )[^.\n]+ \.", content)
    return [text for text in dict.fromkeys(found) if 5 < len(text.split()) < 30 and not re.search("[<@]", text)]


def _in_turn(parts: list[pd.DataFrame], rows: int = 160) -> Data:
    parts = [shuffled(part.drop_duplicates("text")) for part in parts]
    return Data([part[:rows] for part in parts], pd.concat([part[rows : rows + 100] for part in parts]))


def _restaurants(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "e2e" / "devset.csv")


def domains(data: Path) -> Data:
    texts = read(data, "banking77")[0]["text"], _restaurants(data)["ref"], reviews(data)["text"]
    return _in_turn([pd.DataFrame({"text": list(part)}) for part in texts])


def prompts(data: Path) -> Data:
    banking, rated, described = read(data, "banking77")[0], reviews(data), _restaurants(data)
    parts = (
        ("intent: " + banking["text"], banking["label"].str.replace("_", " ")),
        ("describe: " + described["mr"], described["ref"]),
        ("verdict: " + rated["text"], rated["label"].map({0: "thumbs down", 1: "thumbs up"})),
    )
    return _in_turn([pd.DataFrame({"text": source, "label": target}) for source, target in parts])


TUNED = ("finetune",)
CASES = {
    "intents": Case("classification", ENCODER, intents, ((2e-4, 4), (4e-4, 4))),
    "images": Case("classification", "microsoft/resnet-18", images, ((3e-4, 4), (1e-3, 4))),
    "audio": Case("classification", "facebook/wav2vec2-base-960h", digits, ((1e-4, 6),)),
    "multi-label": Case("multi-label", ENCODER, nlupp, ((3e-4, 16),)),
    "regression": Case("regression", ENCODER, sentiment, ((5e-5, 3), (2e-4, 3))),
    "tagging": Case("token-classification", ENCODER, entities, ((3e-4, 4),), TUNED),
    "causal": Case("causal-lm", "distilbert/distilgpt2", domains, ((2e-4, 2),), TUNED),
    "masked": Case("masked-lm", "distilbert/distilbert-base-uncased", domains, ((1e-4, 2),), TUNED),
    "seq2seq": Case("seq2seq", "google-t5/t5-small", prompts, ((1e-3, 2),), TUNED),
}
