"""What both updates share: checking rows, and keeping track of labels by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from hf_incremental.backend.distributed import all_shares
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.ssfn.calibration import error_share, multi_label_line, sharpness
from hf_incremental.ssfn.heads import Head
from hf_incremental.ssfn.settings import MULTI_LABEL, PROBLEM_TYPES, SINGLE_LABEL, SSFNSettings, check_label_count
from hf_incremental.ssfn.targets import Batch, Targets, target_matrix

Add = Callable[[Tensor, Targets], None]


class Learner(ABC):
    """Learns a head from feature vectors: :meth:`add` rows in batches of any size, then :meth:`solve`.

    Attributes:
        labels: Every label that has had rows, the retired ones included.
        summary: What the last solve chose, fit for JSON.
    """

    def __init__(self, settings: SSFNSettings, problem_type: str, device: torch.device | str = "cpu") -> None:
        if problem_type not in PROBLEM_TYPES:
            raise IncrementalError(f"Expected `problem_type` to be one of {PROBLEM_TYPES}, but got {problem_type!r}.")
        self.settings = settings
        self.problem_type = problem_type
        self.device = torch.device("cpu" if torch.device(device).type == "mps" else device)  # MPS lacks float64.
        self.num_inputs: int | None = None
        self.labels: list[str] = []
        self.retired: set[str] = set()
        self.summary: dict[str, Any] = {}

    def add(self, features: Tensor, targets: Targets) -> None:
        """Learn from a batch of rows. A retired label that gets rows is predicted again."""
        if len(features) == len(targets) == 0:
            return
        batch = self._checked(features, targets)
        check_label_count(len({*self.labels, *batch.labels}))
        self._add(batch)
        self.num_inputs = features.shape[1]
        self.labels = list(dict.fromkeys([*self.labels, *batch.labels]))
        self.retired -= set(batch.labels)

    @contextmanager
    def adding_shares(self) -> Iterator[Add]:
        """An :meth:`add` for this process's share of the batches. On leaving, it has learned every process's."""
        own: list[tuple[Tensor, Targets]] = []
        yield lambda features, targets: own.append((features, targets))
        for batch in all_shares(own):
            self.add(*batch)

    @contextmanager
    def tagged_for(self, labels: Collection[str], tasks: Collection[str], so_far: bool = False) -> Iterator[None]:
        """The rows that are added within, or all ``so_far``, belong to these tasks and say nothing of other labels."""
        yield

    def remove(self, features: Tensor, targets: Targets, tasks: Sequence[str] = ()) -> None:
        """Unlearn a batch of rows that was added earlier, each in one of the ``tasks``."""
        raise self._needs_statistics("remove rows")

    def merge(self, other: Self, base: Self | None = None) -> None:
        """Take in what ``other`` has learned. The rows of ``base``, from which both continued, count once."""
        raise self._needs_statistics("merge")

    def join(self, label: str, other: str) -> None:
        """Give the rows of ``label`` the ``other`` one, which none of them has."""
        raise self._needs_statistics("merge labels")

    def retire(self, label: str) -> None:
        """Stop predicting ``label``. Its rows go on shaping the other labels' scores."""
        self._finish_task()
        active = [name for name in self.labels if name not in self.retired]
        _require_label(label, active)
        if len(active) == 1:
            raise IncrementalError(f"Cannot retire {label!r}: a head needs at least one label. Teach another first.")
        self.retired.add(label)

    def rename(self, old: str, new: str) -> None:
        """Give a label another name, which must not be in use."""
        self._finish_task()
        _require_label(old, self.labels)
        if new in self.labels:
            state = "a retired label" if new in self.retired else "a label"
            raise IncrementalError(f"Cannot rename {old!r}: {new!r} is {state} already. Choose another name.")
        names = {label: new if label == old else label for label in self.labels}
        self.labels = list(names.values())
        self.retired = {names[label] for label in self.retired}

    def solve(self, order: Sequence[str] = ()) -> tuple[list[str], Head]:
        """The head and the labels of its outputs: first those that ``order`` names, then the others, sorted."""
        self._finish_task()
        position = {label: index for index, label in enumerate(self.labels)}
        preferred = [label for label in order if label in position]
        others = sorted(self.labels) if self.problem_type in (SINGLE_LABEL, MULTI_LABEL) else self.labels
        outputs = [label for label in dict.fromkeys([*preferred, *others]) if label not in self.retired]
        if not outputs:
            raise DataError("Expected rows with at least one label to solve the head from, but there are none.")
        return outputs, self._head([position[label] for label in outputs])

    def reconfigure(self, settings: SSFNSettings) -> None:
        """Use other settings from the next solve on."""
        if settings.update != self.settings.update:
            raise IncrementalError(
                f"This head learned with update={self.settings.update!r}, and cannot go on with {settings.update!r}. "
                "Keep the update, or train a new head."
            )
        self.settings = settings

    def metadata(self) -> dict[str, Any]:
        """What :meth:`restore` needs beside :meth:`tensors`, fit for JSON."""
        self._finish_task()
        return {
            "problem_type": self.problem_type,
            "num_inputs": self.num_inputs,
            "labels": list(self.labels),
            "retired": sorted(self.retired),
        }

    def restore(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """Go on from a stored state."""
        self.num_inputs = metadata["num_inputs"]
        self.labels = list(metadata["labels"])
        self.retired = set(metadata["retired"])

    def tensors(self) -> dict[str, Tensor]:
        """What must be stored, beside the head itself, in order to go on learning."""
        return {}

    @abstractmethod
    def _add(self, batch: Batch) -> None: ...

    @abstractmethod
    def _finish_task(self) -> None:
        """Take in the rows that still wait."""

    @abstractmethod
    def _head(self, outputs: list[int]) -> Head:
        """The head whose outputs are these positions in ``labels``."""

    def _calibrated(
        self, weight: Tensor, bias: Tensor, outputs: list[int], *, share: Tensor, held_out: Tensor, variance: Tensor
    ) -> dict[str, Tensor]:
        """The last matrices of a head, from those that give every label's least-squares score."""
        extra = {}
        if self.problem_type == SINGLE_LABEL:
            extra["sharpness"] = sharpness(len(self.labels), error_share(held_out.sum(), variance.sum()))
        elif self.problem_type == MULTI_LABEL:
            slope, offset = multi_label_line(share, error_share(held_out, variance))
            weight, bias = slope[:, None] * weight, slope * bias + offset
        return {"weight": weight[outputs], "bias": bias[outputs], **extra}

    def _checked(self, features: Tensor, targets: Targets) -> Batch:
        if features.ndim != 2 or len(features) != len(targets) or self.num_inputs not in (None, features.shape[1]):
            raise DataError(
                f"Expected features of shape ({len(targets)}, {self.num_inputs or 'any'}), a row for each target, "
                f"but got {tuple(features.shape)}. Compute them as for the earlier rows."
            )
        if not features.isfinite().all():
            raise DataError("Expected finite features, but got NaN or infinity. Check the rows, or encode in float32.")
        labels, matrix = target_matrix(targets, self.problem_type, self.labels)
        dtype = torch.promote_types(features.dtype, torch.float32)
        return Batch(features.detach().to(self.device, dtype, copy=True), labels, matrix.to(self.device))

    def _needs_statistics(self, action: str) -> IncrementalError:
        return IncrementalError(
            f"Cannot {action}: update={self.settings.update!r} keeps weights only. Train the head with update='exact'."
        )


def _require_label(label: str, labels: Sequence[str]) -> None:
    if label not in labels:
        shown = ", ".join(map(repr, sorted(labels)[:10])) + (", …" if len(labels) > 10 else "")
        raise IncrementalError(f"Expected one of the head's labels ({shown}), but got {label!r}. Check the spelling.")
