"""Table I and Fig. 1 of Javid et al., "Adaptive Learning without Forgetting via Low-Complexity Convex Networks"."""

import argparse
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
from adaptive_lwf_data import NAMES, Problem, load
from adaptive_lwf_figures import draw_sensitivity, tables

from hf_incremental import SSFNClassifier

OLD_LAYERS, LAYERS = 5, 10
PAPER_FACTOR = 10.0
FACTORS = (0.01, 0.1, 1.0, PAPER_FACTOR, 100.0)
RIDGES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
# A small data set is validated on several splits of its labels, until they hold about this many rows.
VALIDATED_ROWS = 15_000
# Layers for the old task and for the new one. Layer 0 reads no later layer, so a network that ends there shows it.
DEPTHS = {
    "LwF": (LAYERS, LAYERS),
    "LwF, same ridge": (LAYERS, LAYERS),
    "Adaptive LwF": (OLD_LAYERS, LAYERS),
    "Layer 0": (0, 0),
}


def old_labels(problem: Problem, split: int) -> np.ndarray:
    """A random half of the labels."""
    labels = np.unique(problem.y)
    return np.random.default_rng(split).permutation(labels)[: len(labels) // 2]


def accuracies(problem: Problem, predicted: np.ndarray, split: int) -> dict[str, float]:
    """Single-head: every prediction is among all labels."""
    right, old = predicted == problem.test_y, np.isin(problem.test_y, old_labels(problem, split))
    return {"old": 100 * right[old].mean(), "new": 100 * right[~old].mean(), "both": 100 * right.mean()}


def joint(problem: Problem, width: int, ridge: float) -> np.ndarray:
    head = SSFNClassifier(update="lwf", num_layers=LAYERS, width=width, ridge=ridge)
    return head.fit(problem.x, problem.y).predict(problem.test_x)


def exact(problem: Problem) -> np.ndarray:
    """The exact update, with its defaults. Like joint training, it gives the same head for every split."""
    old = np.isin(problem.y, old_labels(problem, 0))
    head = SSFNClassifier().fit(problem.x[old], problem.y[old])
    return head.partial_fit(problem.x[~old], problem.y[~old]).predict(problem.test_x)


def in_two_tasks(
    problem: Problem, method: str, split: int, width: int, ridge: float | None, factors: tuple[float, ...]
) -> list[dict[str, float]]:
    """The accuracies after the new task for each forgetting factor, and the old task's before it."""
    first, second = DEPTHS[method]
    old, old_test = (np.isin(labels, old_labels(problem, split)) for labels in (problem.y, problem.test_y))
    head = SSFNClassifier(update="lwf", num_layers=first, width=width, ridge=ridge).fit(problem.x[old], problem.y[old])
    before, found = 100 * head.score(problem.test_x[old_test], problem.test_y[old_test]), []
    for factor in factors:
        later = deepcopy(head).set_params(num_layers=second, forgetting_factor=factor)
        predicted = later.partial_fit(problem.x[~old], problem.y[~old]).predict(problem.test_x)
        found.append({"factor": factor, "before": before} | accuracies(problem, predicted, split))
    return found


def choose(problem: Problem, width: int, splits: int) -> tuple[dict[str, float], float]:
    """Each method's ridge at the paper's λ, and then adaptive LwF's λ, from the training rows alone."""
    rows, tried = problem.for_validation(), range(np.clip(VALIDATED_ROWS // len(problem.y), 1, splits))

    def both(method: str, ridge: float, factors: tuple[float, ...] = (PAPER_FACTOR,)) -> np.ndarray:
        runs = (in_two_tasks(rows, method, splits + split, width, ridge, factors) for split in tried)
        return np.mean([[run["both"] for run in swept] for swept in runs], axis=0)

    ridges = {name: max(RIDGES, key=lambda ridge: both(name, ridge)[0]) for name in ("LwF", "Adaptive LwF")}
    ridges["Joint"] = max(RIDGES, key=lambda ridge: (joint(rows, width, ridge) == rows.test_y).mean())
    ridges["Layer 0"] = ridges["LwF, same ridge"] = ridges["Adaptive LwF"]
    return ridges, FACTORS[both("Adaptive LwF", ridges["Adaptive LwF"], FACTORS).argmax()]


def measure(problem: Problem, width: int, splits: int) -> pd.DataFrame:
    """One row for each method, split and forgetting factor."""
    ridges, chosen = choose(problem, width, splits)
    at_once, runs = {"Joint": joint(problem, width, ridges["Joint"]), "Exact update": exact(problem)}, []
    for split in range(splits):
        print(f"  split {split + 1} of {splits}", file=sys.stderr, flush=True)
        found = {method: [accuracies(problem, predicted, split)] for method, predicted in at_once.items()}
        for method in DEPTHS:
            factors = (PAPER_FACTOR,) if method.startswith("LwF") else FACTORS
            found[method] = in_two_tasks(problem, method, split, width, ridges[method], factors)
        runs += [
            {"method": method, "split": split, "ridge": ridges.get(method), "chosen_factor": chosen} | run
            for method in found
            for run in found[method]
        ]
    return pd.DataFrame(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds tabular/ and banking77/.")
    parser.add_argument("--datasets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--width", type=int, default=500, help="Random nodes a layer. The paper has 1,000.")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="Banking77's encoder.")
    parser.add_argument("--output", type=Path, default=Path("outputs/adaptive_lwf"))
    arguments = parser.parse_args()
    problems = {name: load(arguments.data, name, arguments.model) for name in arguments.datasets}
    arguments.output.mkdir(parents=True, exist_ok=True)
    runs = pd.DataFrame()
    for name, problem in problems.items():
        print(name, file=sys.stderr, flush=True)
        runs = pd.concat([runs, measure(problem, arguments.width, arguments.splits).assign(data=name)])
        runs.to_csv(arguments.output / "runs.csv", index=False)
    print(tables(runs, PAPER_FACTOR))
    draw_sensitivity(runs, LAYERS, arguments.output / "ssfn-sensitivity.png")


if __name__ == "__main__":
    main()
