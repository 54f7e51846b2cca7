"""Kill `learn` at random moments while it continues a checkpoint in place, and open the folder after each kill.

Each run is forked from this process, which has done the imports, so it needs Linux or macOS.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import pandas as pd
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_incremental.checkpoint.locate import find_state
from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.cli import main as command

EXAMPLES = Path(__file__).parents[1] / "examples" / "data"
AIMED_AT_SAVING = 0.8
ROWS = 8


def forked(work: Callable[..., object], *arguments: object) -> multiprocessing.process.BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def learn(model: object, folder: Path, seed: int) -> None:
    rows, train = pd.read_csv(EXAMPLES / f"task{seed % 3 + 1}.csv"), folder.with_name("rows.csv")
    rows.sample(ROWS, random_state=seed).to_csv(train, index=False)
    sys.stdout = sys.stderr = folder.with_name("log.txt").open("w")
    flags = ["--method", "finetune", "--num-train-epochs", 1, "--replay-per-label", 1]
    sys.exit(command(list(map(str, ["learn", "--model", model, "--train", train, "--output", folder, *flags]))))


def check(folder: Path) -> None:
    """As a user would: the stock loaders, and the state checked against the weights."""
    import_module("transformers.utils.logging").disable_progress_bar()
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    logits = model(**AutoTokenizer.from_pretrained(folder)("hello", return_tensors="pt")).logits
    sys.exit(0 if logits.isfinite().all() and find_state(model).labels else 1)


def stages(folder: Path) -> set[Path]:
    """A save's hidden folder exists from its first write to its last."""
    return set(folder.glob(".incremental-saving-*"))


def wait(process: multiprocessing.process.BaseProcess, until: Callable[[], object]) -> float:
    start = time.monotonic()
    while process.is_alive() and not until():
        time.sleep(0.002)
    return time.monotonic() - start


def finish(process: multiprocessing.process.BaseProcess, folder: Path) -> None:
    process.join()
    if process.exitcode > 0:
        raise SystemExit(f"`learn` failed:\n{folder.with_name('log.txt').read_text()}")


def stress(model: str, kills: int, seed: int, folder: Path) -> Counter[tuple[str, str]]:
    chance, outcomes = random.Random(seed), Counter[tuple[str, str]]()
    finish(forked(learn, model, folder, 0), folder)
    process = forked(learn, folder, folder, 1)
    learning, saving = wait(process, lambda: stages(folder)), wait(process, lambda: not stages(folder))
    finish(process, folder)
    while outcomes.total() < kills:
        tasks, old = len(read_manifest(str(folder))["tasks"]), stages(folder)
        process = forked(learn, folder, folder, chance.randrange(2**31))
        if chance.random() < AIMED_AT_SAVING:
            wait(process, lambda old=old: stages(folder) - old)
            process.join(chance.uniform(0, saving))
        else:
            process.join(chance.uniform(0, learning + saving))
        process.kill()
        finish(process, folder)
        (checking := forked(check, folder)).join()
        gained = None if checking.exitcode else len(read_manifest(str(folder))["tasks"]) - tasks
        if gained not in (0, 1):
            raise SystemExit(f"The checkpoint was lost after {outcomes.total()} kills.")
        if process.exitcode:
            outcomes["while saving" if stages(folder) - old else "elsewhere", "new" if gained else "old"] += 1
    finish(forked(learn, folder, folder, 2), folder)
    if stages(folder):
        raise SystemExit("The last save did not tidy up.")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import_module("hf_incremental.cli.learn")
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = stress(arguments.model, arguments.kills, arguments.seed, Path(scratch, "model"))
    for (moment, version), count in sorted(outcomes.items()):
        print(f"{count:3} kills {moment} left the {version} checkpoint whole")
    if sum(count for (moment, _), count in outcomes.items() if moment == "while saving") < arguments.kills / 2:
        raise SystemExit("Fewer than half of the kills came while saving. Run again on a quieter machine.")


if __name__ == "__main__":
    main()
