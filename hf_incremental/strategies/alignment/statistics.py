"""What is remembered of each label's features once its rows are gone."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from hf_incremental.backend.products import linear
from hf_incremental.data.sampling import sampled

POOLED = "pooled."
"""The start of the stored names of one Gaussian of all examples' features, whatever their labels."""
DIRECTIONS = 24
SHRINKAGE = 0.3
# At this many rows for each feature, the shrinkage is one higher.
SHRINKAGE_ROWS = 5
# Ridge of the drift map, in rows for each feature.
DRIFT_RIDGE = 0.4
# No more rows than these are in memory at once.
CHUNK_ROWS = 2**14


def oriented(vectors: Tensor) -> Tensor:
    """Each row with its largest entry positive. A solver's choice of sign flips with rounding errors, and random draws
    along these vectors would then differ between devices, and between numbers of processes."""
    return vectors * vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()


@dataclass(frozen=True)
class LabelStatistics:
    """A Gaussian for each of C labels over d features.

    Label c has the scatter `directions[c].T @ directions[c]` of its own. What those few directions leave out is
    pooled in `residual`, so the total scatter within labels is exact.
    """

    counts: Tensor  # (C,), 0 for a label that has had no rows
    means: Tensor  # (C, d)
    directions: Tensor  # (C, DIRECTIONS, d)
    residual: Tensor  # (d, d)

    @classmethod
    def empty(cls, width: int) -> "LabelStatistics":
        zeros = torch.zeros
        return cls(zeros(0), zeros(0, width), zeros(0, DIRECTIONS, width), zeros(width, width))

    def tensors(self) -> dict[str, Tensor]:
        """For storage. The directions are most of the size, and need little precision."""
        values = {field.name: getattr(self, field.name).contiguous() for field in fields(self)}
        return values | {"directions": values["directions"].bfloat16()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "LabelStatistics":
        return cls(**{field.name: tensors[field.name].float() for field in fields(cls)})

    def grown(self, labels: int) -> "LabelStatistics":
        """A copy with room for `labels` labels."""

        def padded(values: Tensor) -> Tensor:
            return torch.cat([values, values.new_zeros(labels - len(values), *values.shape[1:])])

        return LabelStatistics(padded(self.counts), padded(self.means), padded(self.directions), self.residual.clone())

    def beside(self, other: "LabelStatistics") -> "LabelStatistics":
        """These statistics, and those of other labels."""
        size = max(len(self.counts), len(other.counts))
        ours, theirs = self.grown(size), other.grown(size)
        return LabelStatistics(*(getattr(ours, field.name) + getattr(theirs, field.name) for field in fields(self)))

    def weighted(self, factor: float) -> "LabelStatistics":
        """As if every row had come `factor` times."""
        return LabelStatistics(self.counts * factor, self.means, self.directions * factor**0.5, self.residual * factor)

    def scatter(self) -> Tensor:
        """Σ (z − μ_label)(z − μ_label)ᵀ over all rows."""
        own = self.directions.flatten(0, 1)
        return self.residual + linear(own.T, own.T)

    def centre(self) -> Tensor:
        return self.means[self.counts > 0].mean(0)

    def between(self) -> Tensor:
        """The covariance of the labels' means."""
        offsets = self.means[self.counts > 0] - self.centre()
        return offsets.T @ offsets / len(offsets)

    def within(self) -> Tensor:
        """The covariance within labels. One imagined row of even spread keeps it invertible at one row a label."""
        scatter = self.scatter()
        spread = (scatter / self.counts.sum() + self.between()).diagonal().mean().clamp(min=1e-12)
        freedom = (self.counts - 1).clamp(min=0).sum()
        return (scatter + spread * torch.eye(len(scatter))) / (freedom + 1)

    def whitening(self, shrinkage: float = SHRINKAGE) -> Tensor:
        """P with Pᵀ·S·P = I, where S is the covariance within labels, shrunk toward a sphere of the same trace.
        The fewer rows there are for each feature, the more it is shrunk."""
        variances, axes = torch.linalg.eigh(self.within())
        variances = variances.clamp(min=0)
        shrinkage += SHRINKAGE_ROWS * len(variances) / float(self.counts.sum())
        return axes * ((1 + shrinkage) / (variances + shrinkage * variances.mean())).sqrt() @ axes.T

    def add(self, features: Tensor, labels: Tensor) -> "LabelStatistics":
        """These statistics and those of more rows, whose `labels` are ids."""
        total = self
        for part, ids in zip(features.split(CHUNK_ROWS), labels.split(CHUNK_ROWS), strict=True):
            total = total._plus(part, ids)
        return total

    def _plus(self, features: Tensor, labels: Tensor) -> "LabelStatistics":
        total = self.grown(max(len(self.counts), int(labels.max()) + 1))
        ids, sizes = labels.unique(return_counts=True)
        deviations = {}
        for label, rows in zip(ids.tolist(), features[labels.argsort(stable=True)].split(sizes.tolist()), strict=True):
            count, mean = float(total.counts[label]), rows.mean(0)
            shift = mean - total.means[label]
            # The scatter of a union is that of its parts, plus a term for the distance between their means.
            between = shift * (count * len(rows) / (count + len(rows))) ** 0.5
            deviations[label] = torch.cat([total.directions[label], rows - mean, between[None]])
            total.means[label] += shift * len(rows) / (count + len(rows))
            total.counts[label] += len(rows)
            total.directions[label] = 0
            total.residual.addmm_(deviations[label].T, deviations[label])
        # Ranked after whitening, a label's directions are those that set it apart, not those that all labels share.
        whiten = total.whitening()
        for label, rows in deviations.items():
            own = torch.linalg.svd(rows @ whiten, full_matrices=False).U[:, :DIRECTIONS].T @ rows
            total.directions[label, : len(own)] = oriented(own)
            total.residual.addmm_(own.T, own, alpha=-1)
        return total

    def drift(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """The A and b for which z·A + b best takes the same rows' features from `before` to `after`. Where those rows
        say nothing, the ridge keeps A at the identity."""
        some = sampled(len(before), CHUNK_ROWS)
        share, before, after, whiten = len(some) / len(before), before[some], after[some], self.whitening()
        origin = before.mean(0)
        inputs = (before - origin) @ whiten
        width = inputs.shape[1]
        gram = inputs.T @ inputs + DRIFT_RIDGE * share * width * torch.eye(width)
        matrix = torch.eye(width) + whiten @ torch.linalg.solve(gram, inputs.T @ (after - before))
        return matrix, after.mean(0) - origin @ matrix

    def mapped(self, matrix: Tensor, shift: Tensor) -> "LabelStatistics":
        return replace(
            self,
            means=(self.means @ matrix + shift) * (self.counts > 0)[:, None],
            directions=linear(self.directions, matrix.T),
            residual=matrix.T @ self.residual @ matrix,
        )

    def drift_compensated(self, before: Tensor, after: Tensor) -> "LabelStatistics":
        """Follow an encoder that has moved."""
        return self.mapped(*self.drift(before, after))
