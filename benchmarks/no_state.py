"""Teach new labels to classifiers that a stock `Trainer` made, with no old rows, and print `learn`'s summaries."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from class_incremental import RETRAINING
from protocol import TASKS, python, read, split_labels, written

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY_ROWS = 200


def teach(model: object, train: pd.DataFrame, test: pd.DataFrame, folder: Path) -> str:
    files = ["--train", written(train, folder / "new"), "--eval", written(test, folder / "test")]
    return python("-m", "hf_incremental", "learn", "--model", model, *files, "--output", folder / "out", "--overwrite")[
        0
    ]


def more_intents(data: Path, folder: Path) -> str:
    """Banking77's last task, on a model that learned the other six at once."""
    train, test = read(data, "banking77")
    is_new = train["label"].isin(split_labels(train["label"], TASKS["banking77"], 0)[-1])
    flags = [*RETRAINING["retrain-tuned"].split(), "--num_train_epochs", 4, "--output_dir", folder / "stock"]
    script = Path(__file__).with_name("stock_trainer.py")
    python(script, "sentence-transformers/all-MiniLM-L6-v2", written(train[~is_new], folder / "old"), *flags)
    return teach(folder / "stock", train[is_new], test, folder)


def another_kind(data: Path, folder: Path) -> str:
    """Banking queries as a third label of a sentiment model."""
    files = sorted((data / "sentiment").glob("*_labelled.txt"))
    lines = [line.rsplit("\t", 1) for file in files for line in file.read_text(encoding="utf-8").split("\n") if line]
    reviews = pd.DataFrame(lines, columns=["text", "label"]).replace({"label": {"0": "NEGATIVE", "1": "POSITIVE"}})
    # Every third review served to choose the method's constants.
    reviews = reviews[reviews.index % 3 > 0]
    train, test = (rows.sample(QUERY_ROWS, random_state=0).assign(label="QUERY") for rows in read(data, "banking77"))
    return teach(SENTIMENT_MODEL, train, pd.concat([reviews.sample(600, random_state=0), test]), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/ and sentiment/.")
    data = parser.parse_args().data
    for case in (more_intents, another_kind):
        with tempfile.TemporaryDirectory() as scratch:
            print(case.__name__, case(data, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
