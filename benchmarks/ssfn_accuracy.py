"""The SSFN head through the command: task by task against one fit, or a few small labels beside many large ones."""

import argparse
import io
import tempfile
from pathlib import Path

import pandas as pd
from protocol import TASKS, learn, python, read, split_labels, write_tasks, written

CALIBRATION_BINS = 15
SMALL_LABELS, SMALL_ROWS = 7, 5


def predictions(model: Path, test: Path) -> pd.DataFrame:
    output = python("-m", "hf_incremental", "predict", "--model", model, "--data", test)[0]
    table = pd.read_csv(io.StringIO(output), keep_default_na=False)
    return table.assign(right=table["prediction"] == table["label"])


def calibration_error(table: pd.DataFrame) -> float:
    """The gap between confidence and accuracy, averaged over bins of equal width."""
    gaps = (table["score"] - table["right"]).groupby((table["score"] * CALIBRATION_BINS).astype(int)).sum()
    return float(gaps.abs().sum() / len(table))


def task_by_task(arguments: argparse.Namespace, seed: int, folder: Path, flags: list[str]) -> str:
    files = write_tasks(arguments.data, arguments.dataset, seed, False, folder)
    learn(arguments.model, files.tasks, folder / "in_turn", flags)
    table = predictions(folder / "in_turn", files.test)
    report = f"accuracy {table['right'].mean():.2%}, calibration error {calibration_error(table):.2%}"
    if arguments.against_one_fit:
        learn(arguments.model, [files.everything], folder / "at_once", flags)
        shared = table["prediction"] == predictions(folder / "at_once", files.test)["prediction"]
        report += f", predictions shared with one fit {shared.mean():.2%}"
    return report


def small_labels(arguments: argparse.Namespace, seed: int, folder: Path, flags: list[str]) -> str:
    train, test = read(arguments.data, arguments.dataset)
    small = split_labels(train["label"], 1, seed)[0][-SMALL_LABELS:]
    few = train[train["label"].isin(small)].groupby("label").sample(SMALL_ROWS, random_state=seed)
    model, test_file, is_small = folder / "model", written(test, folder / "test"), test["label"].isin(small)
    learn(arguments.model, [written(train[~train["label"].isin(small)], folder / "large")], model, flags)
    before = predictions(model, test_file)["right"]
    learn(model, [written(few, folder / "small")], model, flags)
    after = predictions(model, test_file)["right"]
    lost = 100 * (before[~is_small].mean() - after[~is_small].mean())
    return f"accuracy on the small labels {after[is_small].mean():.2%}, points lost on the others {lost:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `learn`.", allow_abbrev=False)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/, clinc150/ or eurosat/.")
    parser.add_argument("--dataset", choices=TASKS, default="banking77")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--against-one-fit", action="store_true")
    parser.add_argument("--small-labels", action="store_true", help=f"Add {SMALL_LABELS} labels of {SMALL_ROWS} rows.")
    arguments, flags = parser.parse_known_args()
    measure = small_labels if arguments.small_labels else task_by_task
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"Seed {seed}: {measure(arguments, seed, Path(scratch), flags)}", flush=True)


if __name__ == "__main__":
    main()
