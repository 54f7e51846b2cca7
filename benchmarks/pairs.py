"""Sentence pairs in three tasks, beside the encoder's plain cosine and a stock `Trainer` on all rows."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from pairs_data import SETS, load
from protocol import written
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from hf_incremental import Predictor, attach_ssfn_head, cli
from hf_incremental.data import DatasetInputs, Inference

TASKS = 3
METHODS = ("cosine", "ssfn", "finetune", "stock")


def is_regression(rows: pd.DataFrame) -> bool:
    return rows["label"].dtype.kind == "f"


def score(test: pd.DataFrame, predicted: np.ndarray) -> float:
    """Spearman's correlation or accuracy, in percent."""
    return 100 * (
        spearmanr(predicted, test["label"])[0] if is_regression(test) else np.mean(predicted == test["label"])
    )


def cosine(name: str, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """For labels, a logistic regression on it."""
    model, tokenizer = attach_ssfn_head(AutoModel.from_pretrained(name), depths=()), AutoTokenizer.from_pretrained(name)

    def embed(texts: pd.Series) -> torch.Tensor:
        inputs = DatasetInputs([{"text": text} for text in texts], model, tokenizer)
        return torch.stack(Inference(model).map(inputs, lambda batch: model.features(**batch)))

    def of(rows: pd.DataFrame) -> np.ndarray:
        return torch.cosine_similarity(embed(rows["text"]), embed(rows["text_pair"])).numpy()

    if is_regression(train):
        return of(test)
    return LogisticRegression(C=1e4).fit(of(train)[:, None], train["label"]).predict(of(test)[:, None])


def in_tasks(name: str, train: pd.DataFrame, folder: Path, flags: list[str]) -> None:
    for task in range(TASKS):
        rows = written(train[task::TASKS], folder.parent / "task")
        command = ["learn", "--model", str(folder) if task else name, "--train", str(rows), "--output", str(folder)]
        if cli.main([*command, *["--task", "regression"] * is_regression(train), *flags]):
            raise SystemExit(1)


def stock(name: str, train: pd.DataFrame, folder: Path, seed: int) -> None:
    """With `TrainingArguments`' defaults."""
    set_seed(seed)
    rows, tokenizer, labels = Dataset.from_pandas(train), AutoTokenizer.from_pretrained(name), {"num_labels": 1}
    if not is_regression(train):
        rows = rows.class_encode_column("label")
        labels = {"id2label": dict(enumerate(rows.features["label"].names))}
    trainer = Trainer(
        model=AutoModelForSequenceClassification.from_pretrained(name, **labels),
        args=TrainingArguments(folder, save_strategy="no", seed=seed),
        train_dataset=rows.map(lambda batch: tokenizer(batch["text"], batch["text_pair"]), batched=True),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


def predictions(method: str, name: str, train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    if method == "cosine":
        return cosine(name, train, test)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        folder = Path(scratch, "model")
        if method == "stock":
            stock(name, train, folder, seed)
        else:
            in_tasks(name, train, folder, ["--method", method, *["--seed", str(seed)] * (method == "finetune")])
        return np.ravel([row["label"] for row in Predictor(folder)(test[["text", "text_pair"]].to_numpy().tolist())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/ and nlupp/.")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation", action="store_true", help="Score on pairs of Banking77's training queries.")
    arguments = parser.parse_args()
    for name in arguments.sets:
        train, test = load(arguments.data, name, arguments.rows, arguments.validation)
        for method in arguments.methods:
            predicted = predictions(method, arguments.model, train, test, arguments.seed)
            print(f"{name}, {method}: {score(test, predicted):.1f}", flush=True)


if __name__ == "__main__":
    main()
