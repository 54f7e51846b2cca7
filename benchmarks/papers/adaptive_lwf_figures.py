"""The tables and the figure of the adaptive LwF experiments, from their runs."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

GROUPS = ["old", "new", "both"]


def tables(runs: pd.DataFrame, factor: float) -> str:
    """Table I at the forgetting factor given, and then adaptive LwF against LwF, split by split. In Markdown."""
    accuracies, differences = [], []
    for name, own in runs.groupby("data", sort=False):
        chosen = own["chosen_factor"].iloc[0]
        lwf, adaptive = _runs_of(own, "LwF", factor), _runs_of(own, "Adaptive LwF", factor)
        methods = [_runs_of(own, "Joint"), lwf, adaptive, _runs_of(own, "Adaptive LwF", chosen)]
        cells = [_means(method) for method in [*methods, _runs_of(own, "Exact update")]]
        cells[3] += f" (λ = {chosen:g})"
        accuracies.append([name, *cells])
        gain = adaptive[GROUPS] - lwf[GROUPS]
        controlled = adaptive["both"] - _runs_of(own, "LwF, same ridge")["both"]
        differences.append(
            [
                name,
                *(f"{points.mean():+.1f} ± {points.sem():.1f}" for points in [*map(gain.get, GROUPS), controlled]),
                f"{(gain['both'] > 0).sum()} of {len(gain)}",
                f"{adaptive['before'].mean():.1f} / {lwf['before'].mean():.1f}",
                " / ".join(f"{method['ridge'].iloc[0]:g}" for method in methods[:3]),
            ]
        )
    first = ["Old / new / both", "Joint", "LwF", "Adaptive LwF", "Adaptive LwF, λ chosen", "Exact update"]
    second = ["Adaptive − LwF", "Old", "New", "Both", "Both, same ridge", "Splits won"]
    second += ["Old task alone, 5 / 10 layers", "Ridge: joint / LwF / adaptive"]
    return f"{_markdown(first, accuracies)}\n\n{_markdown(second, differences)}"


def draw_sensitivity(runs: pd.DataFrame, layers: int, path: Path) -> None:
    """Fig. 1: new against old accuracy as λ grows, at the first layer and the last."""
    sets = runs.groupby("data", sort=False)
    figure = Figure(figsize=(2.5 * max(len(sets), 2), 3.3), layout="constrained")
    for panel, (name, own) in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True):
        for method, layer, marker in (("Layer 0", 0, "s"), ("Adaptive LwF", layers, "o")):
            means = own[own["method"] == method].groupby("factor")[GROUPS].mean()
            (line,) = panel.plot(means["old"], means["new"], marker=marker, markersize=3, label=f"Layer {layer}")
            sizes = [(3 + 2.5 * step) ** 2 for step in range(len(means))]
            panel.scatter(means["old"], means["new"], sizes, color=line.get_color(), marker=marker, alpha=0.5)
        panel.set(title=name, xlabel="Old task (%)", xlim=(0, 100), ylim=(0, 100))
        panel.grid(alpha=0.3)
    figure.axes[0].set_ylabel("New task (%)")
    title = "Markers grow with λ = " + ", ".join(f"{factor:g}" for factor in means.index)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, title=title)
    figure.savefig(path, dpi=100)


def _runs_of(runs: pd.DataFrame, method: str, factor: float | None = None) -> pd.DataFrame:
    own = runs[runs["method"] == method]
    return (own if factor is None else own[own["factor"] == factor]).set_index("split")


def _means(runs: pd.DataFrame) -> str:
    return " / ".join(f"{runs[group].mean():.1f}" for group in GROUPS)


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
