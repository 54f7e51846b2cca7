"""The other task types, the other subcommands, and the estimator."""

import json
import sys
from collections.abc import Iterator

import pandas as pd

from timing.bench import Bench, run
from timing.comparisons import TUNED, around, classifier, ssfn_start, tuned_start
from timing.inputs import LANGUAGE_MODEL, TEXT_ENCODER, Inputs
from timing.table import cost, faster, whole

TAGGING_STEPS, LANGUAGE_STEPS = 160, 16


def types(bench: Bench, inputs: Inputs) -> Iterator[str]:
    """Later tasks with the defaults, so ours also trains on replay rows."""
    update, settings = inputs.images, TUNED | {"num_train_epochs": 2}
    job = {"model": tuned_start(bench, update, "--max-steps", 4), "rows": update.new, "settings": settings}
    ours, through = bench.job("ours.task", **job, test=update.test), "Python, the command's arguments"
    yield cost(
        "Fine-tuning: 2 image labels to 8", through, ours, "Stock", bench.job("stock.task", **job, test=update.test)
    )
    yield around(f"{through}, 240 images", ours)
    tagging = ["--task", "token-classification", "--max-steps", 4]
    tagger = bench.checkpoint("tagger", TEXT_ENCODER, inputs.data / "wnut17/dev.conll", *tagging)
    prepared = bench.folder / "language-model"
    if not prepared.exists():
        bench.command(
            "prepare",
            "--model",
            LANGUAGE_MODEL,
            "--data",
            inputs.data / "text/wikitext2_valid.txt",
            "--output",
            prepared,
        )
    cases = {
        f"A tagger: {TAGGING_STEPS} steps": (tagger, inputs.data / "wnut17/test.conll", ["--max-steps", TAGGING_STEPS]),
        f"distilgpt2: {LANGUAGE_STEPS} steps": (
            prepared,
            inputs.data / "text/shakespeare.txt",
            ["--max-steps", LANGUAGE_STEPS],
        ),
    }
    for work, (model, rows, flags) in cases.items():
        stock = bench.job("command.stock", model=model, rows=rows, flags=flags, output=bench.output)
        yield cost(work, "Command", bench.learn(model, rows, *flags), "Stock", whole(stock))


def commands(bench: Bench, inputs: Inputs) -> Iterator[str]:
    update, tuned = inputs.short, classifier(bench, inputs)
    old = ssfn_start(bench, update)
    both = bench.checkpoint("ssfn-all", old, update.new)
    new = bench.checkpoint("ssfn-new", update.encoder, update.new)
    saved = ["--output", bench.output, "--overwrite"]
    label = pd.read_parquet(update.new)["label"][0]
    cases = {
        "`evaluate` of 3,080 rows": ["evaluate", "--model", tuned, "--data", update.test, "--json"],
        "`prepare` on 3,080 rows": [
            "prepare",
            "--model",
            tuned,
            "--incremental-state",
            "none",
            "--data",
            update.test,
            *saved,
        ],
        "`merge` of 66 labels and 11": ["merge", "--model", old, new, *saved],
        "`forget` of 1,380 rows": ["forget", "--model", both, "--data", update.new, *saved],
        "`rename`": ["rename", "--model", tuned, "--label", label, "--to", "renamed", *saved],
        "`report`": ["report", "--model", tuned],
    }
    importing = run([sys.executable, "-c", "from transformers import Trainer"])
    for work, flags in cases.items():
        ours = bench.command(*flags)
        ours["accuracy"] = json.loads(ours["printed"])["accuracy"] if "--json" in flags else None
        yield cost(work, "Command", ours, "Importing `Trainer`", importing)
    found = bench.job("ours.estimator", model=old, old=update.old, new=update.new, test=update.test)
    yield faster(
        "`SSFNClassifier`: 11 labels to 66", "Python", found["ours"], "Logistic regression, refitted", found["refit"]
    )
