"""What is remembered of each label's features once its rows are gone."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from hf_incremental.backend.products import linear
from hf_incremental.data.sampling import sampled

POOLED = "pooled."
"""The start of the stored names of one Gaussian of all examples' features, whatever their labels."""
# Each label keeps the directions in which it spreads most. What they leave out is pooled in one matrix.
DIRECTIONS = 24
SHRINKAGE = 0.3
# At this many rows for each feature, the shrinkage is one higher.
SHRINKAGE_ROWS = 5
# Ridge of the drift map, in rows for each feature.
DRIFT_RIDGE = 0.4
# How far removing rows may move a mean, as a multiple of their own distance from it.
MAX_LEVERAGE = 3.0
# The share of its variance that a direction keeps at least, for the same reason.
LEAST_SPREAD = 0.1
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
    def empty(cls, width: int) -> LabelStatistics:
        zeros = torch.zeros
        return cls(zeros(0), zeros(0, width), zeros(0, DIRECTIONS, width), zeros(width, width))

    def tensors(self) -> dict[str, Tensor]:
        """For storage. The directions are most of the size, and need little precision."""
        values = {field.name: getattr(self, field.name).contiguous() for field in fields(self)}
        return values | {"directions": values["directions"].bfloat16()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> LabelStatistics:
        return cls(**{field.name: tensors[field.name].float() for field in fields(cls)})

    def grown(self, labels: int) -> LabelStatistics:
        """A copy with room for `labels` labels."""

        def padded(values: Tensor) -> Tensor:
            return torch.cat([values, values.new_zeros(labels - len(values), *values.shape[1:])])

        return LabelStatistics(padded(self.counts), padded(self.means), padded(self.directions), self.residual.clone())

    def beside(self, other: LabelStatistics) -> LabelStatistics:
        """These statistics, and those of other labels."""
        size = max(len(self.counts), len(other.counts))
        ours, theirs = self.grown(size), other.grown(size)
        return LabelStatistics(*(getattr(ours, field.name) + getattr(theirs, field.name) for field in fields(self)))

    def weighted(self, factor: float) -> LabelStatistics:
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

    def add(self, features: Tensor, labels: Tensor) -> LabelStatistics:
        """These statistics and those of more rows, whose `labels` are ids."""
        total = self
        for part, ids in zip(features.split(CHUNK_ROWS), labels.split(CHUNK_ROWS), strict=True):
            total = total._plus(part, ids)
        return total

    def _plus(self, features: Tensor, labels: Tensor) -> LabelStatistics:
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
            total._take_directions(label, rows, whiten)
        return total

    def _take_directions(self, label: int, deviations: Tensor, whiten: Tensor) -> None:
        """Out of the residual, which holds all of these deviations' scatter."""
        own = torch.linalg.svd(deviations @ whiten, full_matrices=False).U[:, :DIRECTIONS].T @ deviations
        self.directions[label, : len(own)] = oriented(own)
        self.residual.addmm_(own.T, own, alpha=-1)

    def remove(self, features: Tensor, labels: Tensor) -> LabelStatistics:
        """Without some of the rows. A label keeps a count of one, since its last rows cannot be told from drift."""
        left = self.grown(len(self.counts))
        for label in (one for one in labels.unique().tolist() if self.counts[one]):
            rows, count = features[labels == label], float(self.counts[label])
            left.counts[label] = remaining = max(count - len(rows), 1.0)
            # Stored means have only followed the encoder approximately, and few remaining rows would magnify that.
            shift = min(len(rows) / remaining, MAX_LEVERAGE) * (self.means[label] - rows.mean(0))
            left.means[label] += shift
            gone = torch.cat([rows - self.means[label], remaining**0.5 * shift[None]])
            # In the coordinates of the label's directions its scatter is the identity, of which this much goes.
            share = gone @ torch.linalg.pinv(self.directions[label], rtol=0.01)
            kept, axes = torch.linalg.eigh(torch.eye(DIRECTIONS) - share.T @ share)
            kept = kept.clamp(min=remaining / count * LEAST_SPREAD)
            left.directions[label] = axes * kept.sqrt() @ axes.T @ self.directions[label]
        return replace(left, residual=self.residual * (left.counts.sum() / self.counts.sum()))

    def recounted(self, counts: Tensor) -> LabelStatistics:
        """As if each label's rows had come so often that they make these counts."""
        factors, total = (counts / self.counts).nan_to_num(0, 0), self.counts.sum().clamp(min=1)
        counts, directions = self.counts * factors, self.directions * factors.sqrt()[:, None, None]
        return LabelStatistics(
            counts, self.means * (counts > 0)[:, None], directions, self.residual * (counts.sum() / total)
        )

    def joined(self, source: int, target: int) -> LabelStatistics:
        """With the rows of the label `source` among those of `target`."""
        total, counts, means = self.grown(len(self.counts)), self.counts[[source, target]], self.means[[source, target]]
        between = (means[0] - means[1]) * (counts.prod() / counts.sum()).sqrt()
        rows = torch.cat([self.directions[source], self.directions[target], between[None]])
        total.counts[target], total.means[target] = counts.sum(), counts @ means / counts.sum()
        total.counts[source] = total.means[source] = total.directions[source] = 0
        total.residual.addmm_(rows.T, rows)
        total._take_directions(target, rows, self.whitening())
        return total

    def drawn(self, counts: dict[int, int], generator: torch.Generator) -> Tensor:
        """So many features from each of these labels' Gaussians, label by label."""
        variances, axes = torch.linalg.eigh(self.residual / self.counts.sum())
        noise = torch.randn(sum(counts.values()), len(axes), generator=generator) * variances.clamp(min=0).sqrt()
        spreads = self.directions / self.counts.sqrt()[:, None, None]
        own = [
            self.means[at] + torch.randn(count, DIRECTIONS, generator=generator) @ spreads[at]
            for at, count in counts.items()
        ]
        return torch.cat(own) + noise @ axes.T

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

    def mapped(self, matrix: Tensor, shift: Tensor) -> LabelStatistics:
        return replace(
            self,
            means=(self.means @ matrix + shift) * (self.counts > 0)[:, None],
            directions=linear(self.directions, matrix.T),
            residual=matrix.T @ self.residual @ matrix,
        )

    def drift_compensated(self, before: Tensor, after: Tensor) -> LabelStatistics:
        """Follow an encoder that has moved."""
        return self.mapped(*self.drift(before, after))
