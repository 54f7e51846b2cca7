"""Sums over rows, from which the least-squares head of all those rows can be solved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from hf_incremental.backend.distributed import sum_in_place
from hf_incremental.errors import CheckpointError
from hf_incremental.ssfn.triangle import Triangle


@dataclass
class Statistics:
    """What is kept of the rows. Its size depends on the nodes and labels, and not on the number of rows.

    Attributes:
        rows: How many rows were summed.
        labels: The name of each row of ``cross`` and ``moments``.
        total: ``Σ y``.
        scatter: ``Σ (y − ȳ)(y − ȳ)ᵀ``. Taken about the mean, it stays accurate in the precision of the features.
            The other tensors are small, and in double precision.
        cross: ``Σ t yᵀ``.
        moments: ``Σ t`` and ``Σ t²`` for each label. For 0/1 targets both count the label's rows.
    """

    rows: float
    labels: list[str]
    total: Tensor
    scatter: Triangle
    cross: Tensor
    moments: Tensor

    @classmethod
    def empty(cls, nodes: int, like: Tensor) -> Statistics:
        """No rows yet, in the precision and on the device of ``like``."""
        total = like.new_zeros(nodes, dtype=torch.float64)
        return cls(0, [], total, Triangle.zeros(nodes, like), total.new_zeros(0, nodes), total.new_zeros(0, 2))

    @classmethod
    def of(cls, nodes: Tensor, targets: Tensor | None = None) -> Statistics:
        """Any labels are named by their positions."""
        found, targets = cls.empty(nodes.shape[1], nodes), nodes[:, :0] if targets is None else targets
        found.add_rows(nodes, list(map(str, range(targets.shape[1]))), targets.double())
        return found

    def leading(self, nodes: int, labels: Sequence[int] = ()) -> Statistics:
        """A copy of the sums of the first `nodes`, and of the labels at these positions."""
        scatter, kept = Triangle([panel.clone() for panel in self.scatter.leading(nodes).panels]), list(labels)
        names = [self.labels[at] for at in kept]
        return Statistics(self.rows, names, self.total[:nodes], scatter, self.cross[kept, :nodes], self.moments[kept])

    @property
    def mean(self) -> Tensor:
        return self.total / max(self.rows, 1)

    def add_rows(self, nodes: Tensor, labels: Sequence[str], targets: Tensor, reduced_precision: bool = False) -> None:
        """Add a batch. ``targets`` has a column for each of ``labels``; the other labels' targets are zero."""
        precise = nodes.double()
        total = precise.sum(0)
        centred = nodes - (total / len(nodes)).to(nodes.dtype)
        self.scatter.add_products(centred, reduced_precision=reduced_precision)
        self._add_totals(len(nodes), total)
        moments = torch.stack([targets.sum(0), targets.square().sum(0)], dim=1)
        self._add_labels(labels, targets.T @ precise, moments)

    def plus(self, other: Statistics, sign: float = 1) -> Statistics:
        """The statistics of both sets of rows; with ``sign=-1``, of these rows without the other's."""
        result = replace(self, scatter=self.scatter.plus(other.scatter, sign), cross=self.cross.clone())
        result._add_totals(sign * other.rows, sign * other.total.to(self.total))
        result._add_labels(other.labels, sign * other.cross.to(self.total), sign * other.moments.to(self.total))
        return result

    def sum_over_processes(self, labels: Sequence[str]) -> None:
        """Become the statistics of every process's rows, of which ``labels`` are all the labels."""
        own = replace(self)
        self.labels, self.total, rows = list(labels), self.total.clone(), torch.tensor([self.rows])
        self.cross, self.moments = (part.new_zeros(len(labels), part.shape[1]) for part in (own.cross, own.moments))
        self._add_labels(own.labels, own.cross, own.moments)
        sum_in_place([rows, self.total, self.cross, self.moments])
        self.rows = int(rows)
        # Each process's scatter is moved to the common mean.
        self.scatter.add_products((own.mean - self.mean).to(self.scatter.like)[None], own.rows)
        sum_in_place(self.scatter.panels)

    def joined(self, label: str, other: str) -> Statistics:
        """With the rows of ``label`` among those of ``other``."""
        result = replace(self, labels=[], cross=self.cross[:0], moments=self.moments[:0])
        result._add_labels([other if name == label else name for name in self.labels], self.cross, self.moments)
        return result

    def without_empty_labels(self) -> Statistics:
        """Drop the labels that no row has any longer."""
        kept = self.moments[:, 0] > 0
        labels = list(compress(self.labels, kept.tolist()))
        return replace(self, labels=labels, cross=self.cross[kept], moments=self.moments[kept])

    def tensors(self) -> dict[str, Tensor]:
        """The tensors to store, with the scatter matrix as a packed triangle."""
        scatter, cross = self.scatter.packed(), self.cross.clone()
        tensors = {"total": self.total, "scatter": scatter, "cross": cross, "moments": self.moments}
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    @classmethod
    def restored(
        cls, tensors: Mapping[str, Tensor], rows: int, labels: Sequence[str], nodes: int, device: torch.device
    ) -> Statistics:
        """The inverse of :meth:`tensors`."""
        expected = {
            "total": (nodes,),
            "scatter": (nodes * (nodes + 1) // 2,),
            "cross": (len(labels), nodes),
            "moments": (len(labels), 2),
        }
        found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if found != expected:
            raise CheckpointError(
                f"Expected SSFN statistics of shapes {expected}, but got {found}. Restore the checkpoint from a copy."
            )
        total, cross, moments = (tensors[name].to(device, copy=True) for name in ("total", "cross", "moments"))
        return cls(rows, list(labels), total, Triangle.unpacked(tensors["scatter"].to(device), nodes), cross, moments)

    def _add_totals(self, rows: float, total: Tensor) -> None:
        """Chan's correction, for two scatter matrices about different means. It holds for negative ``rows`` too."""
        if self.rows and rows and self.rows + rows:
            shift = (self.mean - total / rows).to(self.scatter.like)
            self.scatter.add_products(shift[None], self.rows * rows / (self.rows + rows))
        self.rows += rows
        self.total = self.total + total

    def _add_labels(self, labels: Sequence[str], cross: Tensor, moments: Tensor) -> None:
        new_rows = (0, 0, 0, len(set(labels) - set(self.labels)))
        self.labels = list(dict.fromkeys([*self.labels, *labels]))
        position = {label: index for index, label in enumerate(self.labels)}
        index = torch.tensor([position[label] for label in labels], dtype=torch.long, device=cross.device)
        # In place, since with thousands of labels a copy for each batch would take longer than the rest.
        self.cross = torch.nn.functional.pad(self.cross, new_rows) if any(new_rows) else self.cross
        self.cross.index_add_(0, index, cross)
        self.moments = torch.nn.functional.pad(self.moments, new_rows).index_add(0, index, moments)
