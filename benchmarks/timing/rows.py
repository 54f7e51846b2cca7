"""A job's rows, read without this project, so that the peers can too."""

from collections.abc import Sequence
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
