"""The new tasks, as prompts and completions."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

ROWS, SCORED, INTENTS = 400, 200, 10
Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Task:
    train: Pairs
    test: Pairs
    is_exact: bool
    """Whether it is scored by exact answers, and not by the loss."""


def routing(data: Path, validation: bool) -> Task:
    train, test = (pd.read_csv(data / "banking77" / f"{split}.csv") for split in ("train", "test"))
    intents = random.Random(0).sample(sorted(set(train["category"])), INTENTS)
    train, test = (rows[rows["category"].isin(intents)].sample(frac=1, random_state=0) for rows in (train, test))

    def pairs(rows: pd.DataFrame) -> Pairs:
        return [
            (text, json.dumps({"intent": intent})) for text, intent in zip(rows["text"], rows["category"], strict=True)
        ]

    return Task(pairs(train[:ROWS]), pairs((train[ROWS:] if validation else test)[:SCORED]), is_exact=True)


def writing(data: Path, validation: bool) -> Task:
    def pairs(name: str) -> Pairs:
        rows = pd.read_csv(data / "e2e" / name).sample(frac=1, random_state=0).drop_duplicates("mr")
        return [
            (f"Describe this restaurant: {facts}", text) for facts, text in zip(rows["mr"], rows["ref"], strict=True)
        ]

    train = pairs("devset.csv")
    return Task(
        train[:ROWS], (train[ROWS:] if validation else pairs("testset_w_refs.csv"))[: SCORED // 2], is_exact=False
    )


def gsm8k(data: Path, validation: bool) -> Task:
    def pairs(split: str) -> Pairs:
        rows = pd.read_json(data / "gsm8k" / f"{split}.jsonl", lines=True)
        return list(zip(rows["question"], rows["answer"], strict=True))

    train = pairs("train")
    return Task(train[:ROWS], (train[ROWS:] if validation else pairs("test"))[: SCORED // 2], is_exact=False)


TASKS = {"routing": routing, "writing": writing, "gsm8k": gsm8k}


def as_rows(pairs: Pairs) -> list[dict[str, list[dict[str, str]]]]:
    return [
        {"prompt": [{"role": "user", "content": request}], "completion": [{"role": "assistant", "content": reply}]}
        for request, reply in pairs
    ]
