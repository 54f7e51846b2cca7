"""Table 1 of "Easy incremental learning methods": ten ways to learn six batches, in three layouts."""

import gc
import sys
from pathlib import Path

import pandas as pd
from easy_incremental_spiral import BATCHES, CLASSES, LAYOUTS, METHODS, Experiment, parser, spiral
from matplotlib.figure import Figure

FLOOR = 99.5
DRAWN = ("No method", "FS", "FDR 10%", "FS + BC k=10", "FS + BC k=10 by class")


def markdown(table: pd.DataFrame) -> str:
    lines = [["Method", *table.columns], ["---"] * (1 + table.shape[1]), *table.itertuples()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def tables(runs: pd.DataFrame) -> str:
    """Accuracy after each batch for each layout, then after the last, and what shut-off adds to each method."""
    parts = []
    for layout, own in runs.groupby("layout", sort=False):
        means = own.pivot_table("accuracy", "method", "batch", sort=False)
        parts += [f"Layout: {layout}", markdown(means.map("{:.2f}".format).add_prefix("#"))]
    last, later = runs[runs["batch"] == BATCHES], runs[runs["batch"] > 1].groupby("method", sort=False)
    ends = last.pivot_table("accuracy", "method", "layout", sort=False)
    by_method = last.groupby("method", sort=False)
    ends = ends.assign(All=by_method["accuracy"].mean(), Worst=by_method["accuracy"].min()).map("{:.2f}".format)
    ends["Rows kept"], ends["Steps"] = by_method["kept"].mean().map(round), later["steps"].mean().map(round)
    parts += ["After the last batch", markdown(ends)]

    paired = last.pivot_table("accuracy", ["layout", "seed"], "method", sort=False)
    for name in paired:
        if (shut := "FS" if name == "No method" else f"FS + {name}") in paired:
            gain = paired[shut] - paired[name]
            wins = f"better in {(gain > 0).sum()} and worse in {(gain < 0).sum()} of {len(gain)} runs"
            parts.append(f"{shut} against {name}: {gain.mean():+.2f} ± {gain.sem():.2f} points, {wins}.")
    for name, accuracies in paired.filter(like="FS + BC").items():
        parts.append(f"{name} ends at {FLOOR}% or more in {(accuracies >= FLOOR).sum()} of {len(accuracies)} runs.")
    parts.append(f"Batches that did not reach 100%: {(~runs['fitted']).sum()} of {len(runs)}.")
    return "\n\n".join(parts)


def draw(runs: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    axes = figure.subplots(2, runs["layout"].nunique(), sharey="row", squeeze=False)
    for (above, below), (layout, own) in zip(axes.T, runs.groupby("layout", sort=False), strict=True):
        data = spiral(layout, own["seed"].min())
        for label, marker in zip(range(CLASSES), "o^s", strict=True):
            points, batches = data.points[data.labels == label], data.batches[data.labels == label]
            dots = above.scatter(*points.T, c=batches + 1, s=6, marker=marker, vmin=0.5, vmax=BATCHES + 0.5)
        above.set(title=layout.capitalize(), aspect="equal", xticks=[], yticks=[])
        for method, means in own.pivot_table("accuracy", "batch", "method", sort=False).filter(DRAWN).items():
            below.plot(means, marker=".", label=method)
        below.set(xlabel="Batch", xticks=range(1, BATCHES + 1))
        below.grid(alpha=0.3)
    figure.colorbar(dots, ax=axes[0], label="Batch", ticks=range(1, BATCHES + 1))
    axes[1, 0].set_ylabel("Accuracy on all rows so far (%)")
    figure.legend(*below.get_legend_handles_labels(), loc="outside lower center", ncols=len(DRAWN))
    figure.savefig(path, dpi=80)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, default=5)
    flags.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    flags.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="METHOD")
    options = flags.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    # `Trainer` collects garbage at each start, which takes longer than a small fit if it walks all of the libraries.
    gc.freeze()
    records = []
    for seed in range(options.seeds):
        for layout in options.layouts:
            experiment = Experiment(layout, seed, options)
            records += [
                {"layout": layout, "seed": seed, "method": method, "batch": stage.batch + 1}
                | {"accuracy": stage.accuracy, "kept": len(stage.buffer or ()), **vars(stage.fit)}
                for method in options.methods
                for stage in experiment.stages(method)
            ]
            runs = pd.DataFrame(records)
            runs.to_csv(options.output / "runs.csv", index=False)
            print(f"Seed {seed}, {layout}: done", file=sys.stderr)
    print(tables(runs))
    draw(runs, options.output / "shutoff-table.png")


if __name__ == "__main__":
    main()
