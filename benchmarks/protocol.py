"""The class-incremental protocol: shuffled labels in equal tasks, and a new process for each task."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

TASKS = {"banking77": 7, "clinc150": 10, "eurosat": 5}
VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Files:
    tasks: list[Path]
    everything: Path
    test: Path


def read(data: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training and test rows of a data set, as their authors publish them in `data / name`."""
    if name == "clinc150":
        splits = json.loads((data / name / "data_full.json").read_text(encoding="utf-8"))
        train, test = (pd.DataFrame(splits[split], columns=["text", "label"]) for split in ("train", "test"))
    else:
        tables = (pd.read_csv(data / name / f"{split}.csv", keep_default_na=False) for split in ("train", "test"))
        train, test = (table.rename(columns={"category": "label"}) for table in tables)
    return train, test


def write_tasks(data: Path, name: str, seed: int, validation: bool, folder: Path) -> Files:
    """With `validation`, a fifth of the training rows replaces the test set."""
    if name == "eurosat":
        return _write_image_tasks(data / name, seed, folder)
    train, test = read(data, name)
    if validation:
        test = train.sample(frac=VALIDATION_SHARE, random_state=0)
        train = train.drop(test.index)
    parts = (train[train["label"].isin(labels)] for labels in split_labels(train["label"], TASKS[name], seed))
    tasks = [written(rows, folder / f"task{number}") for number, rows in enumerate(parts, 1)]
    return Files(tasks, written(train, folder / "everything"), written(test, folder / "test"))


def _write_image_tasks(source: Path, seed: int, folder: Path) -> Files:
    names = [path.name for path in (source / "train").iterdir()]
    tasks = []
    for number, labels in enumerate(split_labels(names, TASKS[source.name], seed), 1):
        tasks.append(folder / f"task{number}")
        for label in labels:
            shutil.copytree(source / "train" / label, tasks[-1] / label)
    return Files(tasks, source / "train", source / "test")


def split_labels(names: Iterable[str], tasks: int, seed: int) -> list[list[str]]:
    labels = sorted(set(names))
    random.Random(seed).shuffle(labels)
    size = len(labels) // tasks
    return [labels[start : start + size] for start in range(0, len(labels), size)]


def written(rows: pd.DataFrame, stem: Path) -> Path:
    rows.to_parquet(stem.with_suffix(".parquet"), index=False)
    return stem.with_suffix(".parquet")


def python(*arguments: object) -> tuple[str, float]:
    """What a new Python process prints, and the seconds from its start to its end."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout, time.perf_counter() - start


def learn(model: object, tasks: Sequence[Path], output: Path, flags: Sequence[object]) -> list[float]:
    """Learn the tasks in turn, and return the seconds that each took."""
    seconds = []
    for task in tasks:
        seconds.append(
            python("-m", "hf_incremental", "learn", "--model", model, "--train", task, "--output", output, *flags)[1]
        )
        model = output
    return seconds


def figures(model: Path, test: Path) -> dict[str, float]:
    return dict(json.loads(python("-m", "hf_incremental", "evaluate", "--model", model, "--data", test, "--json")[0]))


def accuracy(model: Path, test: Path) -> float:
    return figures(model, test)["accuracy"]
