"""A job's rows, read without this project, so that the peers can too."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd


def read(path: str) -> tuple[list[Any], list[str]]:
    """Texts or the paths of images, and their labels."""
    if Path(path).is_dir():
        files = sorted(Path(path).glob("*/*"))
        return list(map(str, files)), [file.parent.name for file in files]
    rows = pd.read_parquet(path)
    return list(rows["text"]), list(rows["label"])


def accuracy(answers: Sequence[str], labels: Sequence[str]) -> float:
    return sum(answer == label for answer, label in zip(answers, labels, strict=True)) / len(labels)


def query_seconds(answer: Callable[[str], object], rows: str) -> float:
    """The median for one text at a time, of 300 different ones."""
    seconds = []
    for text in read(rows)[0][:3000:10]:
        start = time.perf_counter()
        answer(text)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
