"""A year of a classifier's life on CLINC150, against one fit on the year's final file.

Twelve cumulative exports bring new rows and labels. 3% of a month's rows come with a wrong label, which the next export
corrects. Two pairs of labels are merged, one label is split and one retired, and ten updates bring five rows each.
"""

import argparse
import contextlib
import io
import json
import random
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
from datasets import Dataset
from protocol import python, read, written

from hf_incremental import IncrementalConfig
from hf_incremental.checkpoint.locate import attach, attached
from hf_incremental.checkpoint.models import load_checkpoint
from hf_incremental.checkpoint.save import save_checkpoint
from hf_incremental.cli import main
from hf_incremental.data.changes import Changes
from hf_incremental.tasks import task_type

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MONTHS, FIRST_LABELS, WRONG_SHARE, TINY_ROWS = 12, 60, 0.03, 5
# Each change follows the export of its month.
MERGES = {4: ("oil_change_when", "oil_change_how"), 8: ("transfer", "weather")}
BROAD, PARTS, SPLIT_MONTH = "pto", ("pto_request", "pto_request_status", "pto_balance"), 6
RETIRED, RETIRED_MONTH = "roll_dice", 10


def command(*arguments: object) -> str:
    """In this process, which spares each step its imports."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(list(map(str, arguments)))
    if status:
        raise SystemExit(err.getvalue())
    return out.getvalue()


def dated(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """With the month in which each row arrives, and the label that it first has."""
    chance, edited = random.Random(seed), [*PARTS, RETIRED, *(label for pair in MERGES.values() for label in pair)]
    others = chance.sample(sorted(set(rows["label"]) - set(edited)), rows["label"].nunique() - len(edited))
    start = {label: 1 if at < FIRST_LABELS else chance.randint(2, 10) for at, label in enumerate(edited + others)}
    months = [chance.randint(start[label], MONTHS) for label in rows["label"]]
    first = [
        chance.choice([other for other in others if start[other] <= month and other != label])
        if month < MONTHS and chance.random() < WRONG_SHARE
        else label
        for label, month in zip(rows["label"], months, strict=True)
    ]
    return rows.assign(month=months, first=first).sample(frac=1, random_state=seed).sort_values("month", kind="stable")


def named(rows: pd.DataFrame, month: int) -> pd.DataFrame:
    """Under the labels that the team uses in this month."""
    names = {old: new for when, (old, new) in MERGES.items() if when < month}
    names |= dict.fromkeys(PARTS, BROAD) if month < SPLIT_MONTH else {}
    rows = rows[rows["label"] != RETIRED] if month > RETIRED_MONTH else rows
    return rows.assign(label=rows["label"].replace(names))[["text", "label"]]


def export(rows: pd.DataFrame, month: int) -> pd.DataFrame:
    rows = rows[rows["month"] <= month]
    return named(rows.assign(label=rows["label"].where(rows["month"] < month, rows["first"])), month)


def play(rows: pd.DataFrame, valid: pd.DataFrame, method: str, model: Path, flags: list[str]) -> None:
    def change(name: str, *more: object) -> None:
        source = ["--model", model] if model.exists() else ["--model", ENCODER, "--method", method]
        print(command(name, *source, "--output", model, *more), flush=True)

    for month in range(1, MONTHS + 1):
        scored = ["--eval", written(named(valid, month), model.with_name("valid"))] if len(valid) else []
        train = written(export(rows, month), model.with_name("export"))
        change("learn", "--train", train, "--note", f"Export {month}", *scored, *flags)
        if month in MERGES:
            change("rename", "--label", MERGES[month][0], "--to", MERGES[month][1], "--merge")
        if month in (SPLIT_MONTH, RETIRED_MONTH):
            change("forget", "--label", BROAD if month == SPLIT_MONTH else RETIRED)
        if month <= 10:
            coming = rows[(rows["month"] == month + 1) & (rows["first"] == rows["label"]) & ~rows["label"].isin(PARTS)]
            tiny = named(coming[coming["label"].isin(rows["label"][rows["month"] <= month])], month + 1)
            change("learn", "--train", written(tiny[:TINY_ROWS], model.with_name("tiny")), *flags)


def predictions(model: Path, test: Path) -> pd.Series:
    return pd.read_csv(io.StringIO(command("predict", "--model", model, "--data", test)))["prediction"]


def one_fit(rows: pd.DataFrame, method: str, work: Path, flags: list[str]) -> Path:
    if not (model := work / f"{method}-once").exists():
        final = written(export(rows, MONTHS), work / "final")
        command("learn", "--model", ENCODER, "--method", method, "--train", final, "--output", model, *flags)
    return model


def splits(arguments: argparse.Namespace) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The dated training rows, the validation rows, and those to score on."""
    train, test = read(arguments.data, "clinc150")
    found = json.loads((arguments.data / "clinc150" / "data_full.json").read_text(encoding="utf-8"))
    valid = pd.DataFrame(found["val"], columns=["text", "label"])
    return dated(train, arguments.seed), valid, named(valid if arguments.validation else test, MONTHS)


def year(arguments: argparse.Namespace, method: str, work: Path, flags: list[str]) -> None:
    rows, valid, test = splits(arguments)
    play(rows, valid if arguments.eval else valid[:0], method, work / f"{method}-year", flags)
    once = one_fit(rows, method, work, flags)
    ours, theirs = (predictions(model, written(test, work / "test")) for model in (work / f"{method}-year", once))
    accuracies = [(found.to_numpy() == test["label"].to_numpy()).mean() for found in (ours, theirs)]
    print(
        f"{method}: the year ends at {accuracies[0]:.2%} and one fit at {accuracies[1]:.2%}. They agree on "
        f"{(ours == theirs).mean():.2%} of {len(test):,} rows."
    )


def merges(arguments: argparse.Namespace, method: str, work: Path, flags: list[str]) -> None:
    """Ten random pairs of the one fit's labels, merged in the model and outside it."""
    rows, _, test = splits(arguments)
    model, labels = (
        one_fit(rows, method, work, flags),
        random.Random(arguments.seed).sample(sorted(set(test["label"])), 20),
    )
    names, file = dict(zip(labels[:10], labels[10:], strict=True)), written(test, work / "test")
    outside, wanted = predictions(model, file).replace(names), test["label"].replace(names).to_numpy()
    for old, new in names.items():
        source, model = model, work / "merged"
        command("rename", "--model", source, "--label", old, "--to", new, "--merge", "--output", model, "--overwrite")
    is_merged = test["label"].isin(labels).to_numpy()
    for name, found in (("in the model", predictions(model, file)), ("outside it", outside)):
        hits = found.to_numpy() == wanted
        own = f"{hits[is_merged].sum()} of {is_merged.sum()} rows"
        print(f"{method}, merged {name}: {own} right, and {hits.mean():.2%} of all.")


def cost(arguments: argparse.Namespace, method: str, work: Path, flags: list[str]) -> None:
    """Whole commands, in turns, on the one fit. The rows are numbered copies of its own. The known ones are only
    entered in its ledger, which is all that a task reads of them."""
    rows = splits(arguments)[0]
    final = export(rows, MONTHS).sample(frac=1, random_state=0)
    copies = pd.concat([final.assign(text=final["text"] + f" {copy}") for copy in range(7)], ignore_index=True)
    known, new, base = copies[:100_000], copies[100_000:101_000], work / f"{method}-known"
    model, tokenizer = load_checkpoint(str(one_fit(rows, method, work, flags)))
    task, state = task_type(model), attached(model)
    listed = Changes.of(
        task.labelled(task.inputs(Dataset.from_pandas(known), tokenizer, {})), state, IncrementalConfig()
    )
    attach(model, replace(state, ledger=listed.ledger))
    save_checkpoint(model, tokenizer, base)
    files = written(new, work / "new"), written(pd.concat([known, new]), work / "grown")
    learn = ["-m", "hf_incremental", "learn", "--model", base, "--output", work / "timed", "--overwrite", *flags]
    seconds = [[python(*learn, "--train", file)[1] for file in files] for _ in range(arguments.repeats)]
    alone, grown = map(statistics.median, zip(*seconds, strict=True))
    print(
        f"{method}: 1,000 rows take {alone:.1f} s, and {grown:.1f} s after 100,000 known ones: {grown / alone:.2f}×.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `hf-incremental learn`.")
    parser.add_argument("data", type=Path, help="The folder that holds clinc150/.")
    parser.add_argument("--methods", nargs="+", choices=["ssfn", "finetune"], default=["ssfn", "finetune"])
    parser.add_argument("--part", choices=["year", "merges", "cost"], default="year")
    parser.add_argument("--repeats", type=int, default=3, help="Of each timing.")
    parser.add_argument("--validation", action="store_true", help="Score on the validation rows.")
    parser.add_argument("--eval", action="store_true", help="Score each export too, for the report.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, help="Keep the models here.")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := arguments.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for method in arguments.methods:
            {"year": year, "merges": merges, "cost": cost}[arguments.part](arguments, method, work, flags)
