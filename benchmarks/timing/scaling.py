"""How the cost grows with the history, the rows and the labels."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from timing.bench import Bench, median
from timing.comparisons import TUNED, ssfn_start, tuned_start
from timing.inputs import TEXT_ENCODER, Inputs
from timing.table import cost

METHODS = {"SSFN": "ssfn", "Fine-tuning": "finetune"}
SETTINGS = TUNED | {"num_train_epochs": 2}
THROUGH = "Python, the command's arguments"


def history(bench: Bench, inputs: Inputs) -> Iterator[str]:
    files = inputs.twenty_tasks
    for title, method in METHODS.items():
        first = bench.checkpoint(f"{method}-1", TEXT_ENCODER, files[0], "--method", method)
        late: Path = first
        for number, rows in enumerate(files[1:-1], 2):
            # Short tasks leave as large a state as whole ones do.
            late = bench.checkpoint(f"{method}-{number}", late, rows, "--max-steps", 4)
        second, last = (
            median(partial(bench.job, "ours.task", model=model, rows=rows, settings=SETTINGS))
            for model, rows in ((first, files[1]), (late, files[-1]))
        )
        yield cost(f"{title}: task 20, of 700 rows", THROUGH, last, "Task 2", second)


def rows(bench: Bench, inputs: Inputs) -> Iterator[str]:
    update = inputs.short
    for title, start, count in (("SSFN", ssfn_start, 5000), ("Fine-tuning", tuned_start, 600)):
        few, many = (
            bench.job("ours.task", model=start(bench, update), rows=inputs.queries(size), settings=SETTINGS)
            for size in (count, 10 * count)
        )
        yield cost(f"{title}: {10 * count:,} rows", THROUGH, many, f"{count:,} rows", few)


def labels(bench: Bench, inputs: Inputs) -> Iterator[str]:
    update = inputs.many_labels
    old = pd.read_parquet(update.old)
    few = inputs.file("few-labels", old[old["label"].isin(old["label"].unique()[:80])])
    for title, method in METHODS.items():
        starts = (
            bench.checkpoint(f"{method}-{name}", TEXT_ENCODER, rows, "--method", method, "--max-steps", 4)
            for name, rows in (("few", few), ("many", update.old))
        )
        small, large = (
            bench.job("ours.task", model=start, rows=update.new, test=test, settings=SETTINGS)
            for start, test in zip(starts, (None, update.test), strict=True)
        )
        yield cost(f"{title}: 20 labels of 5 rows to 1,980", THROUGH, large, "The same, to 80", small)
