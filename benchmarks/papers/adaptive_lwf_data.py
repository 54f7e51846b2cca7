"""The data sets of the adaptive LwF experiments, as arrays."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel, AutoTokenizer

NAMES = ("Vowel", "Satimage", "Letter", "Banking77")
# As the sets are usually divided: 528 of 990 rows, 4,435 of 6,435, and 13,333 of 20,000.
TRAINING_SHARE = {"Vowel": 528 / 990, "Satimage": 4435 / 6435, "Letter": 2 / 3}
VALIDATION_SHARE = 0.25
BATCH = 64


@dataclass(frozen=True)
class Problem:
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def for_validation(self) -> Problem:
        """The last of the training rows stand in for the test set."""
        cut = round(len(self.y) * (1 - VALIDATION_SHARE))
        return Problem(self.x[:cut], self.y[:cut], self.x[cut:], self.y[cut:])


def load(data: Path, name: str, encoder: str) -> Problem:
    if name == "Banking77":
        train, test = (pd.read_csv(data / "banking77" / f"{split}.csv") for split in ("train", "test"))
        train = train.sample(frac=1, random_state=0)
        x, test_x = (embed(rows["text"].tolist(), encoder) for rows in (train, test))
        return Problem(x, train["category"].to_numpy(str), test_x, test["category"].to_numpy(str))
    table = pd.read_csv(data / "tabular" / f"{name.lower()}.csv")
    if name == "Letter":
        table = table.sample(frac=1, random_state=0)
    cut = round(len(table) * TRAINING_SHARE[name])
    train, test = table[:cut], table[cut:]
    # Vowel is in order of speakers. Like its test set, its validation rows should be from other speakers.
    if name != "Vowel":
        train = train.sample(frac=1, random_state=0)
    columns = train.drop(columns="label")
    # The network has no bias, so it gets a constant column.
    x, test_x = (
        ((rows[columns.columns] - columns.mean()) / columns.std()).assign(constant=1.0).to_numpy()
        for rows in (train, test)
    )
    return Problem(x, train["label"].to_numpy(str), test_x, test["label"].to_numpy(str))


@torch.no_grad()
def embed(texts: list[str], encoder: str) -> np.ndarray:
    """The mean of each text's tokens, at unit length."""
    tokenizer, model = AutoTokenizer.from_pretrained(encoder), AutoModel.from_pretrained(encoder)
    order, sums = np.argsort([len(ids) for ids in tokenizer(texts)["input_ids"]], kind="stable"), []
    for start in range(0, len(order), BATCH):
        batch = tokenizer([texts[row] for row in order[start : start + BATCH]], padding=True, return_tensors="pt")
        sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums).double()).numpy()[order.argsort()]
