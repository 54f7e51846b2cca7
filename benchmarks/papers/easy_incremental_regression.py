"""Fig. 1 and Appendix B of "Easy incremental learning methods": a curve in six batches, under hard shut-off."""

import argparse
import gc
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from datasets import Dataset
from easy_incremental_network import Network, Recipe, fit, importance_after
from matplotlib.figure import Figure
from torch.nn.functional import mse_loss

BATCHES, BATCH_ROWS, NOISE = 6, 20, 0.03
# A batch is fitted at this root mean squared error.
TOLERANCE = 0.07
HALVING_STEPS = 16
X = np.linspace(-3, 3, BATCHES * BATCH_ROWS, dtype=np.float32)
ORDERS = {"neighbours": (0, 1, 2, 3, 4, 5), "far apart": (0, 2, 5, 1, 4, 3)}
# The forms that are tried on a batch, each from the same weights, until one fits it.
METHODS = {"No method": ("plain",), "Hard": ("hard",), "Hard, else regularised": ("hard", "regularised")}


@dataclass(frozen=True)
class Stage:
    rows: np.ndarray
    curve: np.ndarray
    form: str
    fitted: bool
    free: float
    """The share of the weights that no earlier row gave a gradient."""


def targets(seed: int) -> np.ndarray:
    return np.sin(1.5 * X) + 0.2 * X + np.random.default_rng(seed).normal(0, NOISE, len(X))


def stages(
    model: Network, y: np.ndarray, order: Sequence[int], forms: Sequence[str], recipe: Recipe
) -> Iterator[Stage]:
    importance = None
    for batch in order:
        own = np.arange(BATCH_ROWS) + batch * BATCH_ROWS
        rows, before = Dataset.from_dict({"points": X[own, None].tolist(), "label": y[own].tolist()}), model
        for form in forms if importance else ("plain",):
            model = deepcopy(before)
            if fitted := fit(model, rows.to_list(), recipe, None if form == "plain" else importance, form).fitted:
                break
        shut = sum(int(values.count_nonzero()) for values in (importance or {}).values())
        yield Stage(own, model.outputs(X[:, None]).numpy()[:, 0], form, fitted, 1 - shut / model.num_parameters())
        importance = importance_after(model, rows, importance)


def error(stage: Stage, y: np.ndarray, rows: np.ndarray | slice) -> float:
    return float(np.sqrt(np.mean((stage.curve[rows] - y[rows]) ** 2)))


def regularised(run: list[Stage]) -> int:
    return sum(stage.form == "regularised" for stage in run)


def draw(runs: dict[str, list[Stage]], y: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(11, 1.9 * len(runs)), layout="constrained")
    grid = figure.subplots(len(runs), BATCHES, sharex=True, sharey=True)
    for row, (method, run) in zip(grid, runs.items(), strict=True):
        row[0].set_ylabel(method.replace(", ", ",\n"))
        for number, (axes, stage) in enumerate(zip(row, run, strict=True), 1):
            axes.plot(X, y, ".", color="#0072b2", markersize=2)
            axes.plot(X[stage.rows], y[stage.rows], "s", color="#009e73", markersize=3)
            axes.plot(X, stage.curve, color="red", linewidth=1)
            axes.set_title(f"{number}: {stage.form}{'' if stage.fitted else ', no fit'}", fontsize=10)
            axes.set(ylim=(-2.2, 2.2), xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def summary(runs: list[list[Stage]]) -> list[str]:
    """Of one method's runs, in the order of their seeds."""
    later = [stage for run in runs for stage in run[1:]]
    errors = [error(run[-1], targets(seed), slice(None)) for seed, run in enumerate(runs)]
    return [
        f"{np.mean(errors):.2f} ({min(errors):.2f} to {max(errors):.2f})",
        f"{sum(stage.fitted for stage in later)} of {len(later)}",
        str(regularised(later)),
        " / ".join(f"{np.mean([run[batch].free for run in runs]):.0%}" for batch in (1, -1)),
    ]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--output", type=Path, default=Path("outputs/easy_incremental"))
    flags.add_argument("--width", type=int, default=256)
    flags.add_argument("--seeds", type=int, default=5)
    flags.add_argument("--optimizer", choices=("sgd", "adam"), default="adam", help="sgd takes the paper's step size")
    flags.add_argument("--max-steps", type=int, default=400, help="for each batch and form")
    options = flags.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    gc.freeze()
    recipe = Recipe(
        options.optimizer, options.max_steps, HALVING_STEPS, lambda out, y: bool(mse_loss(out[:, 0], y) <= TOLERANCE**2)
    )
    print("| Batches | Method | Error at the end | Later batches fitted | Regularised | Free weights, batch 2 / 6 |")
    print("|---" * 6 + "|")
    for name, order in ORDERS.items():
        runs = {
            method: [
                list(stages(Network(1, options.width, 1, seed), targets(seed), order, forms, recipe))
                for seed in range(options.seeds)
            ]
            for method, forms in METHODS.items()
        }
        for method, own in runs.items():
            print(f"| {' | '.join([name.capitalize(), method, *summary(own)])} |", flush=True)
        # The first seed with the most regularised batches.
        seed = int(np.argmax([regularised(run) for run in runs["Hard, else regularised"]]))
        shown = {method: own[seed] for method, own in runs.items()}
        draw(shown, targets(seed), options.output / f"shutoff-regression-{name.replace(' ', '-')}.png")


if __name__ == "__main__":
    main()
