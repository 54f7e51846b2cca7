"""Exports, rejection and suggestions, beside adaptive-classifier."""

import argparse
import random
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from protocol import read, written
from sklearn.metrics import roc_auc_score
from timing.bench import Bench
from timing.job import Figures

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
VALID_ROWS, UNSEEN_INTENTS, REJECT = 1000, 19, 0.05
POOL_ROWS, ROUND_ROWS, ROUNDS = 4000, 250, 5


@dataclass
class Splits:
    name: str
    train: Path
    valid: Path
    test: Path
    unseen: Path


class Run:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.bench = Bench(options.peers, folder, folder / "output")
        train, self.test = read(options.data, "banking77")
        order = list(range(len(train)))
        random.Random(0).shuffle(order)
        self.valid, self.train = train.iloc[order[:VALID_ROWS]], train.iloc[order[VALID_ROWS:]]

    def banking77(self) -> Splits:
        names = sorted(set(self.train["label"]))
        random.Random(0).shuffle(names)
        unseen = names[:UNSEEN_INTENTS]
        known = [rows[~rows["label"].isin(unseen)] for rows in (self.train, self.valid, self.test)]
        return self._splits("banking77", [*known, self.test[self.test["label"].isin(unseen)]])

    def clinc150(self) -> Splits:
        splits = pd.read_json(self.options.data / "clinc150" / "data_full.json", typ="series")
        parts = [pd.DataFrame(splits[name], columns=["text", "label"]) for name in ("train", "val", "test", "oos_test")]
        return self._splits("clinc150", parts)

    def _splits(self, name: str, parts: list[pd.DataFrame]) -> Splits:
        return Splits(name, *(written(rows, self.folder / f"{name}-{at}") for at, rows in enumerate(parts)))

    def made(self, name: str, *command: object) -> Path:
        if not (self.folder / name).exists():
            self.bench.command(*command, "--output", self.folder / name)
        return self.folder / name

    def models(self, splits: Splits, method: str) -> dict[str, Path]:
        """The calibrated checkpoint, and its exports."""
        name = f"{splits.name}-{method}"
        learned = self.bench.checkpoint(name, ENCODER, splits.train, "--method", method)
        model = self.made(f"{name}-calibrated", "calibrate", "--model", learned, "--data", splits.valid)
        return {
            "checkpoint": model,
            "float32": self.made(f"{name}-float32", "export", "--model", model),
            "int8": self.made(f"{name}-int8", "export", "--model", model, "--int8"),
        }

    def peer(self, splits: Splits) -> Path:
        if not (model := self.folder / f"{splits.name}-adaptive").exists():
            self.bench.job("peers.adaptive_first", True, encoder=ENCODER, rows=splits.train, output=model)
        return model


def quality(run: Run) -> Iterator[str]:
    yield "Rows | Method | Model | Accuracy | Same labels | AUROC | Caught at 5% | Stored rule: rejected, caught"
    for splits in (getattr(run, name)() for name in run.options.sets):
        rows, expected = {"known": splits.test, "unseen": splits.unseen}, pd.read_parquet(splits.test)["label"]
        for method in run.options.methods:
            if method == "adaptive":
                found = run.bench.job("peers.adaptive_scope", True, model=run.peer(splits), **rows)
                yield f"{splits.name} | adaptive-classifier | float32 | {found['accuracy']:.2%} | | {_scope(found)} |"
                continue
            models = run.models(splits, method)
            answers = {form: run.bench.job("served.answers", model=model, **rows) for form, model in models.items()}
            for form, found in answers.items():
                accuracy, same = (
                    np.mean(np.array(found["labels"]) == one) for one in (expected, answers["checkpoint"]["labels"])
                )
                rule = ", ".join(f"{np.mean(np.array(found[name]) < found['threshold']):.1%}" for name in rows)
                yield f"{splits.name} | {method} | {form} | {accuracy:.2%} | {same:.2%} | {_scope(found)} | {rule}"


def _scope(found: Figures) -> str:
    known, unseen = np.array(found["known"]), np.array(found["unseen"])
    area = roc_auc_score([1] * len(known) + [0] * len(unseen), [*known, *unseen])
    return f"{100 * area:.1f} | {np.mean(unseen < np.quantile(known, REJECT)):.1%}"


def speed(run: Run) -> Iterator[str]:
    yield "Method | Model | One query | 10,000 rows | 10 rows"
    splits, bench, texts = run.banking77(), run.bench, pd.concat([run.test, run.train])[:10_000]
    queries, files = written(texts, run.folder / "queries"), [run.folder / f"{size}.csv" for size in (10_000, 10)]
    for file in files:
        texts[: int(file.stem)].to_csv(file, index=False)
    for method in run.options.methods:
        if method == "adaptive":
            jobs = [written(texts[: int(file.stem)], file) for file in files]
            many, few = (bench.job("peers.adaptive_predict", True, model=run.peer(splits), rows=one) for one in jobs)
            yield _times("adaptive-classifier | int8", many["query"], many["whole"], few["whole"])
            continue
        models = run.models(splits, method)
        query = bench.job("served.pipeline_query", model=models["checkpoint"], rows=queries)["query"]
        yield f"{method} | `pipeline()` | {1e3 * query:.2f} ms | |"
        for form, model in models.items():
            query = bench.job("served.query", model=model, rows=queries)["query"]
            many, few = (bench.command("predict", "--model", model, "--data", file)["seconds"] for file in files)
            yield _times(f"{method} | {form}", query, many, few)


def _times(name: str, query: float, many: float, few: float) -> str:
    return f"{name} | {1e3 * query:.2f} ms | {many:.1f} s | {few:.2f} s"


def suggestions(run: Run) -> Iterator[str]:
    yield f"Method | Rows | Accuracy after each {ROUND_ROWS} labels | Labels for random rows' last accuracy"
    for method in run.options.methods:
        curves = {how: _learning_curve(run, method, how == "suggested") for how in ("random", "suggested")}
        sizes, best = ROUND_ROWS * np.arange(1, ROUNDS + 1), np.maximum.accumulate(curves["suggested"])
        share = np.interp(curves["random"][-1], best, sizes, right=np.inf) / sizes[-1]
        for how, curve in curves.items():
            needed = 1 if how == "random" else share
            yield f"{method} | {how} | {', '.join(f'{100 * one:.1f}' for one in curve)} | {needed:.2f}"


def _learning_curve(run: Run, method: str, suggested: bool) -> list[float]:
    """Each round teaches the last round's model only the newly labelled rows. The first round's are random."""
    pool, chosen, model, curve = run.train[:POOL_ROWS], range(ROUND_ROWS), run.folder / "rounds", []
    shutil.rmtree(model, ignore_errors=True)
    test = written(run.test, run.folder / "test")
    for done in range(1, ROUNDS + 1):
        rows, pool = written(pool.iloc[chosen], run.folder / "round"), pool.drop(pool.index[chosen])
        unlabelled = written(pool, run.folder / "pool") if suggested and done < ROUNDS else None
        job = {"model": model, "pool": unlabelled, "count": ROUND_ROWS, "test": test}
        if method == "adaptive":
            found = run.bench.job("peers.adaptive_round", True, encoder=ENCODER, rows=rows, **job)
        else:
            source = model if model.exists() else ENCODER
            run.bench.command("learn", "--model", source, "--train", rows, "--method", method, "--output", model)
            found = run.bench.job("served.suggest", **job)
        curve.append(found["accuracy"])
        chosen = found["rows"] or range(ROUND_ROWS)
    return curve


def main() -> None:
    parts = {part.__name__: part for part in (quality, speed, suggestions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds banking77/ and clinc150/.")
    parser.add_argument("--peers", type=Path, help="The Python of an environment with benchmarks/peers.txt.")
    parser.add_argument("--work", type=Path, help="A folder in which models are kept from one run to the next.")
    for flag, choices in (
        ("parts", [*parts]),
        ("sets", ["banking77", "clinc150"]),
        ("methods", ["ssfn", "finetune", "adaptive"]),
    ):
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    options.methods = [method for method in options.methods if options.peers or method != "adaptive"]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for part in options.parts:
            for line in parts[part](Run(options, folder)):
                print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()
