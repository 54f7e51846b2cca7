"""Fine-tuning with the defaults on few rows, rare labels, tiny updates, and models that have no state."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from protocol import read, split_labels, written

from accuracy import runs
from accuracy.cases import CASES, ENCODER, Data, reviews, shuffled, wikitext
from hf_incremental import Predictor
from hf_incremental.checkpoint.models import load_checkpoint
from hf_incremental.tasks import task_type

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FINETUNE = ("--method", "finetune")


def right(model: object, rows: pd.DataFrame) -> pd.Series:
    return rows["label"] == [answer["label"] for answer in Predictor(str(model))(list(rows["text"]))]


def regression(data: Path, out: Path) -> Iterator[str]:
    rows = reviews(data)[["text", "label"]]
    for size, scale in ((100, 1), (300, 1), (300, 1000), (700, 1)):
        train, test = (part.assign(label=part["label"] * scale) for part in (rows[:size], rows[2000:]))
        runs.learn(ENCODER, train, out, *FINETUNE, "--task", "regression", "--overwrite")
        line = f"{size} rows of 0 and {scale}: RMSE {runs.score(*load_checkpoint(str(out)), test) ** 0.5:.3f}"
        if scale == 1:
            model, tokenizer = runs.fresh(CASES["regression"], Data([train], test))
            runs.train(model, task_type(model).encode(runs.as_dataset(train), tokenizer), out.parent, 5e-5, 3, 8)
            line += f", and {runs.score(model, tokenizer, test) ** 0.5:.3f} with Trainer's defaults"
        yield line


def rare_label(data: Path, out: Path) -> Iterator[str]:
    train, test = map(shuffled, read(data, "banking77"))
    for name in split_labels(train["label"], 1, 1)[0][:3]:
        rows, scored = (
            part.assign(label=part["label"].where(part["label"] == name, "other")) for part in (train, test)
        )
        rows = pd.concat([rows[rows["label"] == "other"][:5000], rows[rows["label"] == name][:3]])
        for method in ("finetune", "ssfn"):
            runs.learn(ENCODER, rows, out, "--method", method, "--overwrite")
            yield f"{method}: recall {right(out, scored).groupby(scored['label']).mean().round(3).to_dict()}"


def tiny_updates(data: Path, out: Path) -> Iterator[str]:
    train, test = read(data, "banking77")
    names = split_labels(train["label"], 1, 1)[0][:24]
    rows, test = shuffled(train[train["label"].isin(names)]), test[test["label"].isin(names)]
    runs.learn(ENCODER, rows[:1035], once := out.with_name("once"), *FINETUNE)
    runs.learn(ENCODER, rows[:960], out, *FINETUNE)
    before, start = right(out, test), 960
    for size in (5, 10, 7, 8, 5) * 2:
        runs.learn(out, rows[start : (start := start + size)], out)
    after = right(out, test)
    yield f"{after.mean():.1%} against {right(once, test).mean():.1%} at once; {sum(before & ~after)} turned wrong"


def third_label(data: Path, out: Path) -> Iterator[str]:
    rows = reviews(data).query("site == 'imdb_labelled'")
    rows["label"] = rows["label"].map({0: "NEGATIVE", 1: "POSITIVE"})
    kinds = {"WikiText": wikitext(data), "banking": read(data, "banking77")[1]["text"]}
    test = rows[400:]
    yield f"before: {right(SENTIMENT, test).mean():.1%}"
    for kind, mixed in (("WikiText", 0), ("WikiText", 40), ("banking", 40)):
        new = shuffled(pd.DataFrame({"text": kinds[kind], "label": kind}))
        inputs = written(
            pd.concat([rows[200 + mixed : 400], new[200 : 200 + mixed]])[["text"]], out.with_name("inputs")
        )
        runs.learn(SENTIMENT, new[:200], out, "--unlabeled", inputs, "--overwrite")
        old, own = right(out, test).mean(), right(out, new[240:540]).mean()
        yield f"{kind}, {mixed} of it among the inputs: old labels {old:.1%}, new {own:.1%}"


def inversion(data: Path, out: Path) -> Iterator[str]:
    train, test = read(data, "banking77")
    names, train = split_labels(train["label"], 1, 1)[0], shuffled(train).groupby("label").head(50)
    for count in (6, 12):
        old, scored, new, own = (
            rows[rows["label"].isin(part)] for part in (names[:count], names[-3:]) for rows in (train, test)
        )
        model, tokenizer = runs.fresh(CASES["intents"], Data([old], scored))
        runs.train(model, task_type(model).encode(runs.as_dataset(old), tokenizer), out.parent, 2e-4, 4)
        for part in (model, tokenizer):
            part.save_pretrained(stock := out.with_name("stock"))
        runs.learn(stock, new, out, "--allow-forgetting", "--overwrite")
        before, after = right(stock, scored).mean(), right(out, scored).mean()
        yield f"{count} intents and 3 more: old labels {before:.1%} to {after:.1%}, new {right(out, own).mean():.1%}"


PARTS = {part.__name__: part for part in (regression, rare_label, tiny_updates, third_label, inversion)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that docs/accuracy.md describes.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            for line in PARTS[name](arguments.data, Path(scratch, "model")):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
