"""How far a share that was measured on few rows may be from the truth, with 95% confidence."""

Z = 1.96
FEW_ROWS = 1000
"""With more, a figure is given without its uncertainty."""
MEASURABLE_ROWS = 20
"""With fewer, a change is called not measured."""


def interval(share: float, rows: int) -> tuple[float, float]:
    """Wilson's score interval."""
    centre, spread = share * rows + Z**2 / 2, Z * (max(0.0, share * (1 - share)) * rows + Z**2 / 4) ** 0.5
    return max(0.0, (centre - spread) / (rows + Z**2)), min(1.0, (centre + spread) / (rows + Z**2))


def paired_margin(lost: int, gained: int, rows: int) -> float:
    """Of a change in accuracy on the same rows, from those that turned wrong and right (Agresti and Min, 2005)."""
    return Z * (lost + gained + 1 - (lost - gained) ** 2 / (rows + 2)) ** 0.5 / (rows + 2)


def likely_range(share: float, rows: int) -> str:
    """Such as "84.0% to 93.1%", or nothing where the rows are many."""
    return "{:.1%} to {:.1%}".format(*interval(share, rows)) if 0 < rows < FEW_ROWS else ""
