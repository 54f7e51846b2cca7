"""What a label's precision and recall are computed from."""

from typing import NamedTuple


class LabelCounts(NamedTuple):
    """How often a label is true, is predicted, and is both."""

    rows: int
    predicted: int
    right: int

    @property
    def precision(self) -> float | None:
        return self.right / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.right / self.rows if self.rows else None

    @property
    def f1(self) -> float:
        return 2 * self.right / max(1, self.rows + self.predicted)
