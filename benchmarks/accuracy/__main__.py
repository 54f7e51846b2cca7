"""Every task type and method in three tasks with the defaults, beside three baselines."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from accuracy import runs
from accuracy.cases import CASES
from hf_incremental.tasks import task_type_named

HEADER = "| Case | Method | Metric | Ours | Trivial | Sequential | `Trainer` on all rows | Share of its gain |"


def kept(path: Path, run: Callable[[], float]) -> float:
    if not path.exists():
        path.write_text(json.dumps(run()))
    return float(json.loads(path.read_text()))


def compare(name: str, source: Path, work: Path, scratch: Path) -> None:
    case = CASES[name]
    data, metric = case.data(source), task_type_named(case.task).metric
    trivial = kept(work / f"{name}-trivial", partial(runs.trivial, case, data))
    tried = {
        (rate, epochs): kept(
            work / f"{name}-stock-{rate}-{epochs}",
            partial(runs.stock, case, data, [data.everything], rate, epochs, scratch),
        )
        for rate, epochs in case.stock
    }
    best = (min if metric == "loss" else max)(tried, key=tried.__getitem__)
    sequential = kept(work / f"{name}-sequential", partial(runs.stock, case, data, data.tasks, *best, scratch))
    for method in case.methods:
        ours = kept(work / f"{name}-{method}", partial(runs.ours, case, data, method, scratch))
        cells = [
            f"{one:.3f}" if metric == "loss" else f"{100 * one:.1f}" for one in (ours, trivial, sequential, tried[best])
        ]
        share = (ours - trivial) / (tried[best] - trivial)
        print(f"| {name} | {method} | {metric} | {' | '.join(cells)} | {share:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that docs/accuracy.md describes.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--work", type=Path, default=Path("outputs/accuracy"), help="Results here are not run again.")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    print(HEADER + "\n" + "|---" * 8 + "|")
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, arguments.data, arguments.work, Path(scratch))


if __name__ == "__main__":
    main()
