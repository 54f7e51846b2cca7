"""``update="exact"``: summed statistics, so that any order and split of the rows gives the same head."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from hf_incremental.backend.distributed import all_shares, from_main, is_main, process_count
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.ssfn.calibration import balanced
from hf_incremental.ssfn.expansion import Expansion
from hf_incremental.ssfn.heads import ExactHead, Head
from hf_incremental.ssfn.learner import Add, Learner
from hf_incremental.ssfn.partial_labels import MIN_ROWS, PREFIX, Group, Groups
from hf_incremental.ssfn.settings import MULTI_LABEL, REGRESSION, SINGLE_LABEL, SSFNSettings, check_label_count
from hf_incremental.ssfn.solution import explains_removal, solve
from hf_incremental.ssfn.statistics import Statistics
from hf_incremental.ssfn.targets import Batch, Targets, join_batches, labels_of, target_matrix

# Each update reads and writes the whole scatter matrix, so rows wait until there are enough to be worth it.
# Many more would need fresh memory from the system each time.
_CHUNK_ROWS = 512


class RunningSum:
    """Statistics that take batches of any size."""

    def __init__(self, expansion: Expansion, statistics: Statistics) -> None:
        self.expansion = expansion
        self.statistics = statistics
        self._waiting: list[Batch] = []
        self._reduced_precision = False

    def add(self, batch: Batch) -> None:
        self._waiting.append(batch)
        self._reduced_precision = torch.is_autocast_enabled(batch.features.device.type)
        if sum(len(waiting.features) for waiting in self._waiting) >= _CHUNK_ROWS:
            self.flush()

    def flush(self) -> Statistics:
        """The statistics of all rows so far."""
        if self._waiting:
            labels = labels_of(self._waiting)
            features, targets = join_batches(self._waiting, labels)
            self._waiting = []
            with torch.autocast(features.device.type, enabled=False):
                parts = max(1, len(features) // _CHUNK_ROWS)
                for inputs, rows in zip(features.tensor_split(parts), targets.tensor_split(parts), strict=True):
                    nodes = self.expansion(inputs.to(self.statistics.scatter.like))
                    self.statistics.add_rows(nodes, labels, rows, self._reduced_precision)
        return self.statistics


class ExactLearner(Learner):
    """Everything that it chooses (ridge, depth, balance, calibration) is a function of the summed statistics."""

    _learned: RunningSum | None = None
    _removed: RunningSum | None = None
    _groups = Groups()

    @contextmanager
    def adding_shares(self) -> Iterator[Add]:
        """Only sums travel between the processes."""
        if process_count() == 1:
            yield self.add
            return
        known, taught = list(self.labels), []
        if self._learned and not is_main():
            like = self._learned.flush().scatter.like
            self._learned.statistics = Statistics.empty(self._learned.expansion.ends[-1], like)

        def add(features: Tensor, targets: Targets) -> None:
            self.add(features, targets)
            taught.append(target_matrix(targets, self.problem_type, self.labels)[0])

        yield add
        # The main process has the first batch, and another may have none.
        learned = self._learned
        plan: Any = learned and (self.num_inputs, learned.expansion, learned.statistics.scatter.like)
        self.num_inputs, expansion, like = from_main(plan)
        self._learned = learned or RunningSum(expansion, Statistics.empty(expansion.ends[-1], like.to(self.device)))
        found = [label for labels in all_shares(taught) for label in labels]
        self.labels, self.retired = list(dict.fromkeys([*known, *found])), self.retired.difference(found)
        check_label_count(len(self.labels))
        self._learned.flush().sum_over_processes(self.labels)

    @contextmanager
    def tagged_for(self, labels: Collection[str], tasks: Collection[str], so_far: bool = False) -> Iterator[None]:
        before = self._linear_sums() if self._learned and not so_far else None
        yield
        added = self._linear_sums().plus(before, -1) if before else self._linear_sums()
        if added.rows >= MIN_ROWS:
            self._groups = self._groups.plus([Group(frozenset(labels), frozenset(tasks), added)])

    def _linear_sums(self) -> Statistics:
        return self._require_rows().flush().leading(self._require_rows().expansion.ends[0])

    def remove(self, features: Tensor, targets: Targets, tasks: Sequence[str] = ()) -> None:
        if len(features) == len(targets) == 0:
            return
        batch = self._checked(features, targets)
        learned = self._require_rows()
        if self._removed is None:
            empty = Statistics.empty(learned.expansion.ends[-1], learned.statistics.scatter.like)
            self._removed = RunningSum(learned.expansion, empty)
        self._removed.add(batch)
        if self._groups.groups and tasks:
            with torch.autocast(self.device.type, enabled=False):
                self._groups = self._groups.without(replace(learned.expansion, num_layers=0)(batch.features), tasks)

    def merge(self, other: Self, base: Self | None = None) -> None:
        combined = self._statistics_of(self).plus(self._statistics_of(other))
        check_label_count(len(combined.labels))
        retired = self.retired | other.retired
        if base is not None:
            advice = "Check that both heads continued from this base."
            combined = self._subtract(combined, self._statistics_of(base), advice)
            # A label that was retired in the base is back if either side has taught it again.
            retired -= base.retired - (self.retired & other.retired)
        self.retired = retired
        self._groups = self._groups.plus(other._groups.groups).plus(base._groups.groups if base else (), -1)
        self._adopt(combined)

    def join(self, label: str, other: str) -> None:
        self._adopt(self._statistics_of(self).joined(label, other))
        self._groups = self._groups.renamed(label, other)

    def rename(self, old: str, new: str) -> None:
        super().rename(old, new)
        self._require_rows().statistics.labels = list(self.labels)
        self._groups = self._groups.renamed(old, new)

    def reconfigure(self, settings: SSFNSettings) -> None:
        if self._learned is not None and settings.update == "exact":
            kept = self._learned.expansion
            deeper = (settings.num_layers or 0) > kept.num_layers
            if deeper or settings.width not in (None, kept.width) or settings.seed != kept.seed:
                raise IncrementalError(
                    f"The statistics were summed for at most {kept.num_layers} layers of width {kept.width} with seed "
                    f"{kept.seed}, but got num_layers={settings.num_layers}, width={settings.width} and "
                    f"seed={settings.seed}. Keep those settings, train a new head, or use update='lwf', which can grow."
                )
        super().reconfigure(settings)

    def metadata(self) -> dict[str, Any]:
        shared, learned = super().metadata(), self._require_rows()
        shared |= {"groups": self._groups.metadata()} if self.problem_type == MULTI_LABEL else {}
        return shared | {"rows": learned.statistics.rows, "expansion": asdict(learned.expansion)}

    def tensors(self) -> dict[str, Tensor]:
        return self._statistics_of(self).tensors() | self._groups.tensors()

    def restore(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        super().restore(tensors, metadata)
        expansion = Expansion(**metadata["expansion"])
        self._groups = Groups.restored(tensors, metadata.get("groups", ()), expansion.ends[0], self.device)
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith(PREFIX)}
        statistics = Statistics.restored(own, metadata["rows"], self.labels, expansion.ends[-1], self.device)
        self._learned = RunningSum(expansion, statistics)

    def _add(self, batch: Batch) -> None:
        if self._learned is None:
            expansion = Expansion.planned(self.settings, batch.features.shape[1])
            self._learned = RunningSum(expansion, Statistics.empty(expansion.ends[-1], batch.features))
        self._learned.add(batch)

    def _finish_task(self) -> None:
        if self._learned is not None:
            statistics = self._learned.flush()
            removed, self._removed = self._removed, None
            if removed is not None:
                advice = "Pass only rows that were learned, with the labels that they have now."
                self._adopt(self._subtract(statistics, removed.flush(), advice))

    def _head(self, outputs: list[int]) -> Head:
        learned = self._require_rows()
        statistics, full = learned.statistics, learned.expansion
        solution = solve(
            statistics,
            full.ends,
            regression=self.problem_type == REGRESSION,
            ridge=self.settings.ridge,
            depth=self.settings.num_layers,
            baseline_input=self.settings.baseline_input,
        )
        weight, bias, counts = solution.weight, solution.bias, statistics.moments[:, 0]
        if self.problem_type == SINGLE_LABEL:
            means = statistics.cross[:, : weight.shape[1]] / counts[:, None]
            variances = statistics.scatter.diagonal()[: full.ends[0]].clamp_min(0) / statistics.rows
            weight, bias = balanced(weight, bias, counts, means, variances)
        share, held_out, variance = counts / statistics.rows, solution.held_out, solution.variance
        for at, own_share, fit in self._groups.refits(statistics):
            weight[at] = torch.nn.functional.pad(fit.weight, (0, weight.shape[1] - fit.weight.shape[1]))
            bias[at], share[at], held_out[at], variance[at] = fit.bias, own_share, fit.held_out, fit.variance
        matrices = self._calibrated(weight, bias, outputs, share=share, held_out=held_out, variance=variance)
        self.summary = {"depth": solution.depth, "ridge": solution.ridge, "costs": solution.costs}
        return ExactHead(matrices, Expansion(full.num_inputs, full.width, solution.depth, full.seed))

    def _require_rows(self) -> RunningSum:
        if self._learned is None:
            raise IncrementalError("Expected a head that has learned rows, but this one has not. Teach it first.")
        return self._learned

    def _statistics_of(self, other: Learner) -> Statistics:
        """The up-to-date statistics of ``other``, if they can be added to these."""
        if not isinstance(other, ExactLearner):
            raise other._needs_statistics("merge")
        other._finish_task()
        ours, theirs = ((learner.problem_type, learner._require_rows().expansion) for learner in (self, other))
        if ours != theirs or (self.problem_type == REGRESSION and set(self.labels) != set(other.labels)):
            raise IncrementalError(
                f"Expected heads with the same targets and random layers, {ours}, but got {theirs} with "
                f"{len(other.labels)} outputs. Teach both from one base, with the same settings."
            )
        return other._require_rows().statistics

    def _subtract(self, whole: Statistics, part: Statistics, advice: str) -> Statistics:
        if part.rows >= whole.rows:
            raise DataError(f"Cannot subtract {part.rows} rows from {whole.rows}: at least one must remain. {advice}")
        remaining = whole.plus(part, sign=-1)
        if self.problem_type != REGRESSION:
            for label, count in zip(remaining.labels, remaining.moments[:, 0].tolist(), strict=True):
                if count < 0:
                    raise DataError(f"Cannot subtract {-count:.0f} more rows of {label!r} than were learned. {advice}")
            remaining = remaining.without_empty_labels()
        if not explains_removal(remaining, whole, self._require_rows().expansion.ends):
            raise DataError(f"The rows to subtract are not among those that the statistics were summed from. {advice}")
        return remaining

    def _adopt(self, statistics: Statistics) -> None:
        self._require_rows().statistics = statistics
        self.labels = list(statistics.labels)
        self.retired &= set(self.labels)
