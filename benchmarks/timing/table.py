"""The table's lines."""

from timing.job import Figures

HEADER = "| Work | Through | Ours | Against | Theirs | Ratio |\n|---|---|---|---|---|---|"


def faster(work: str, through: str, ours: Figures, peer: str, theirs: Figures) -> str:
    return _line(work, through, ours, peer, theirs, f"{theirs['seconds'] / ours['seconds']:.1f}× as fast")


def cost(work: str, through: str, ours: Figures, base: str, theirs: Figures) -> str:
    share = ours["seconds"] / theirs["seconds"]
    return _line(work, through, ours, base, theirs, f"{share:.{3 if share < 0.1 else 2}f} of its cost")


def whole(figures: Figures) -> Figures:
    """A job as a script: with its imports and loading, as a command has them."""
    return figures | {"seconds": figures["whole"]}


def _line(work: str, through: str, ours: Figures, other: str, theirs: Figures, ratio: str) -> str:
    return f"| {' | '.join([work, through, _cell(ours), other, _cell(theirs), ratio])} |"


def _cell(figures: Figures) -> str:
    forms = {"seconds": "{:.3g} s", "memory": "{:.1f} GB", "accuracy": "{:.1%}", "error": "error {:.0e}"}
    return ", ".join(form.format(figures[key]) for key, form in forms.items() if figures.get(key) is not None)
