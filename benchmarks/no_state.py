"""Teach new labels to classifiers that a stock `Trainer` made, with no old rows, and print `learn`'s summaries."""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from class_incremental import RETRAINING
from protocol import TASKS, python, read, split_labels, written

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_ROWS = 200
REVIEWS = 1000
CASES = ["intents", "banking+assistant", "assistant", "wikitext"]
# The first 15 of the shuffled intents served to choose the method's constants.
INTENTS = slice(30, 40)


def teach(model: object, train: pd.DataFrame, test: pd.DataFrame, folder: Path) -> str:
    files = ["--train", written(train, folder / "new"), "--eval", written(test, folder / "test")]
    flags = ["--model", model, *files, "--output", folder / "out", "--overwrite"]
    return python("-m", "hf_incremental", "learn", *flags)[0]


def more_intents(data: Path, folder: Path) -> str:
    """Banking77's last task, on a model that learned the other six at once."""
    train, test = read(data, "banking77")
    is_new = train["label"].isin(split_labels(train["label"], TASKS["banking77"], 0)[-1])
    flags = [*RETRAINING["retrain-tuned"].split(), "--num_train_epochs", 4, "--output_dir", folder / "stock"]
    script = Path(__file__).with_name("stock_trainer.py")
    python(script, "sentence-transformers/all-MiniLM-L6-v2", written(train[~is_new], folder / "old"), *flags)
    return teach(folder / "stock", train[is_new], test, folder)


def reviews(data: Path) -> pd.DataFrame:
    files = sorted((data / "sentiment").glob("*_labelled.txt"))
    lines = [line.rsplit("\t", 1) for file in files for line in file.read_text(encoding="utf-8").split("\n") if line]
    rows = pd.DataFrame(lines, columns=["text", "label"]).replace({"label": {"0": "NEGATIVE", "1": "POSITIVE"}})
    # Every third review served to choose the method's constants.
    return rows[rows.index % 3 > 0].sample(REVIEWS, random_state=0)


def texts(data: Path, kind: str) -> list[str]:
    if kind == "banking":
        return list(read(data, "banking77")[1]["text"])
    if kind == "assistant":
        rows = read(data, "clinc150")[0]
        return list(rows["text"][rows["label"].isin(split_labels(rows["label"], 1, 0)[0][INTENTS])])
    content = (data / "text" / "wikitext2_test.txt").read_text(encoding="utf-8")
    sentences = re.findall(r"(?<= \. )[^.\n]+ \.", content.replace(" @-@ ", "-"))
    return [text for text in sentences if 5 < len(text.split()) < 30 and not re.search("[<@]", text)]


def more_kinds(data: Path, folder: Path, kinds: list[str]) -> Iterator[str]:
    """Each kind of text in turn, as one more label of a sentiment model."""
    model, test = SENTIMENT_MODEL, reviews(data)
    for kind in kinds:
        rows = pd.DataFrame({"text": texts(data, kind), "label": kind}).drop_duplicates().sample(frac=1, random_state=0)
        test = pd.concat([test, rows[NEW_ROWS : 2 * NEW_ROWS]])
        yield teach(model, rows[:NEW_ROWS], test, folder)
        model = str(folder / "out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder with banking77/, clinc150/, sentiment/ and text/.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    for case in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            data, folder = args.data, Path(scratch)
            summaries = [more_intents(data, folder)] if case == "intents" else more_kinds(data, folder, case.split("+"))
            for summary in summaries:
                print(case, summary, flush=True)


if __name__ == "__main__":
    main()
