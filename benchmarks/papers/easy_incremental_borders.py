"""Fig. 4 of "Easy incremental learning methods": the boundaries and the border points after each batch."""

import gc

import numpy as np
from easy_incremental_spiral import BATCHES, COLOURS, LAYOUTS, METHODS, Experiment, Spiral, Stage, parser
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GRID = np.linspace(-1.1, 1.1, 120)


def draw(axes: Axes, data: Spiral, stage: Stage) -> None:
    plane = np.stack(np.meshgrid(GRID, GRID), -1)
    logits = stage.model.outputs(plane.reshape(-1, 2)).reshape(len(GRID), len(GRID), -1).numpy()
    for label, colour in enumerate(COLOURS):
        lead = logits[..., label] - np.delete(logits, label, -1).max(-1)
        axes.contourf(GRID, GRID, lead, [0, np.inf], colors=colour, alpha=0.2)
    seen, now = data.batches <= stage.batch, data.batches == stage.batch
    axes.scatter(*data.points[seen].T, c=COLOURS[data.labels[seen]], s=4)
    axes.scatter(*data.points[now].T, s=12, facecolors="none", edgecolors="black", linewidths=0.5)
    if stage.buffer:
        axes.scatter(*np.array(stage.buffer.rows["points"][:]).T, s=40, facecolors="none", edgecolors="red")
    axes.set(title=f"Batch {stage.batch + 1}: {stage.accuracy:.1f}%", aspect="equal", xticks=[], yticks=[])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--layout", choices=LAYOUTS, default="patches")
    flags.add_argument("--method", choices=METHODS, default="FS + BC k=5", metavar="METHOD")
    options = flags.parse_args()
    gc.freeze()
    experiment = Experiment(options.layout, options.seed, options)
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    for axes, stage in zip(figure.subplots(2, BATCHES // 2).flat, experiment.stages(options.method), strict=True):
        draw(axes, experiment.data, stage)
        print(f"Batch {stage.batch + 1}: {stage.accuracy:.2f}% of all rows so far, {len(stage.buffer or ())} rows kept")
    options.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output / "shutoff-borders.png", dpi=80)


if __name__ == "__main__":
    main()
