"""Draw the seconds that an update takes, beside its peers'."""

from pathlib import Path

from matplotlib.figure import Figure

from timing.comparisons import UPDATE


def draw(lines: list[str], path: Path) -> None:
    rows = [cells for line in lines if (cells := line.strip("| ").split(" | "))[0] == UPDATE]
    figure = Figure((9, 2.6), layout="constrained")
    interfaces = list(dict.fromkeys(row[1] for row in rows))
    for axes, through in zip(figure.subplots(1, len(interfaces), sharey=True), interfaces, strict=True):
        own = [row for row in rows if row[1] == through]
        cells = {"The SSFN head": own[0][2].split(", ")} | {row[3]: row[4].split(", ") for row in own}
        seconds = [float(cell[0].removesuffix(" s")) for cell in cells.values()]
        bars = axes.barh(list(cells), seconds, color=["tab:blue"] + ["darkgrey"] * len(own))
        axes.bar_label(bars, [f"{cell[0]}, {cell[-1]}" for cell in cells.values()], padding=3)
        axes.set(title=through, xlabel="Seconds", xlim=(0, 1.45 * max(seconds)), ylim=(len(own) + 0.6, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Adding 11 labels to 66 on two CPU cores, and the accuracy on all 77")
    figure.savefig(path, dpi=110)
