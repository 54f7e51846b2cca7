"""One task: its examples and strategies, taken through their stages."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import compress
from typing import Any, cast

from torch.distributed.tensor import DTensor

from hf_incremental.architecture import is_ssfn
from hf_incremental.backend.distributed import copy_from_main, from_main
from hf_incremental.backend.sharding import local
from hf_incremental.checkpoint.fingerprint import fingerprinted
from hf_incremental.checkpoint.locate import attach, learned_labels
from hf_incremental.data.changes import label_rows
from hf_incremental.data.examples import Examples
from hf_incremental.errors import IncrementalError
from hf_incremental.evaluation.history import abridged, metrics_of, with_drift
from hf_incremental.evaluation.retention import Retention
from hf_incremental.files.table import cut_note
from hf_incremental.state import STALE, State, stamp
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.replay.memory import still_valid
from hf_incremental.tasks import TaskType
from hf_incremental.trainer.agreement import check_same_task, same_state, same_weights
from hf_incremental.trainer.safety import Snapshot
from hf_incremental.types import DatasetLike

logger = logging.getLogger(__name__)
EvalDatasets = DatasetLike | Mapping[str, DatasetLike] | None


class Task:
    """Creating it leaves the model as it is."""

    def __init__(self, context: TaskContext, examples: Examples, strategies: Sequence[Strategy]) -> None:
        self.context, self.task_type, previous = context, cast(TaskType, examples.task_type), context.previous
        if previous and previous.task != self.task_type.name:
            raise IncrementalError(
                f"The model's incremental state is for {previous.task}, and this task is {self.task_type.name}. Load "
                "the model with the class that it was saved from, or set `incremental_state` to 'none'."
            )
        context.examples = context.new = examples
        if previous and previous.replay and context.config.replay != "none":
            context.replayed, context.held_out = still_valid(previous.replay.to_list(), examples, context.withdrawn)
        _unlearn_emptied_labels(context)
        self.strategies = [*self.task_type.strategies(context.config), *strategies]
        self.mistaken: list[int] = []
        """The positions in the user's data set of the corrections that the finished model still gets wrong."""
        self.is_ready = False
        """Whether it has got as far as the training loop."""
        self._snapshot: Snapshot | None = None

    @property
    def id(self) -> str:
        """Tells this task's intermediate checkpoints from those that another left in the same folder."""
        return f"{self.context.previous.id if self.context.previous else 'first'} {self.context.examples.digest.digest}"

    def uses(self, hook: str) -> bool:
        return any(getattr(type(strategy), hook) is not getattr(Strategy, hook) for strategy in self.strategies)

    def select_examples(self) -> None:
        for strategy in self.strategies:
            strategy.select_examples(self.context)

    def start(self, evaluation: EvalDatasets) -> None:
        """Ready the model for the training loop."""
        context = self.context
        self._check()
        self.select_examples()
        self._retention = self._watch(evaluation, owner=0)
        self._retention.measure_before()
        self._snapshot = Snapshot(context.model)
        context.held_out_set = self._retention.held_out_set
        for strategy in self.strategies:
            strategy.before_task(context)
        self.is_ready = True

    def finalize_model(self) -> None:
        self.context.weights_changed()
        for strategy in self.strategies:
            strategy.finalize_model(self.context)
        if self.uses("finalize_model"):
            # Processors of different kinds may round differently.
            copy_from_main(one for one in self.context.model.parameters() if not isinstance(one, DTensor))

    def finish(self) -> dict[str, float]:
        """Give the trained model its state, and return the task's metrics."""
        model = self.context.model
        if not all(part.sum().isfinite() or part.isfinite().all() for part in map(local, model.parameters())):
            raise IncrementalError("Training has left NaN or infinite weights, so the task was not learned.")
        # Batch norms have seen different examples, and a node may lack the best checkpoint.
        same_weights(model)
        self.finalize_model()
        return self._record(self._consolidated(), self._retention)

    def prepare(self, evaluation: EvalDatasets) -> dict[str, float]:
        """The same for a model that has learned these examples elsewhere."""
        self._check()
        self.context.record["prepared"] = True
        return self._record(self._consolidated(), self._watch(evaluation, owner=self.context.number))

    def undo(self) -> None:
        if self._snapshot:
            self._snapshot.restore()
            self.context.model.zero_grad()
            attach(self.context.model, self.context.previous)

    def _check(self) -> None:
        context = self.context
        check_same_task(context.previous, context.examples)
        read = [name for strategy in self.strategies for name in strategy.settings]
        read += ["allow_repeat", "restore_labels", "trust_label_ids"] if context.changes else []
        if context.unlabeled is not None and "unlabeled_dataset" not in read:
            raise IncrementalError(
                f"This {self.task_type.name} model cannot use unlabelled inputs. Leave out `unlabeled_dataset` or "
                "--unlabeled, and run `prepare` on any old rows that you have."
            )
        if unused := context.config.unused(read + ["sort_batches"] * self.task_type.sorts_batches):
            logger.warning(f"With this method and `protect`, these settings have no effect: {', '.join(unused)}.")
        for note in cut_note(context.examples.inputs.cut):
            logger.warning(note)

    def _watch(self, evaluation: EvalDatasets, owner: int) -> Retention:
        context, history = self.context, self.context.previous.tasks if self.context.previous else []
        parts = [
            part
            for part in (evaluation.values() if isinstance(evaluation, Mapping) else [evaluation])
            if part is not None
        ]
        found = [self.task_type.evaluation_examples(part, context) for part in parts]
        known = history, context.learned, owner, context.has_old
        examples = context.examples, [part for part in found if part is not None], (context.replayed, context.held_out)
        return Retention(context.inference, context.config, *known, *examples, context.ledger)

    def _consolidated(self) -> State:
        context, tasks = self.context, self.context.previous.tasks if self.context.previous else []
        settings = {name: value for name, value in asdict(context.config).items() if name != "note"}
        state = State("finetune", self.task_type.name, self.task_type.names, settings, tasks)
        for strategy in self.strategies:
            strategy.consolidate(context, state)
        # An SSFN head's statistics are large, and the same on every process already.
        return fingerprinted(state if is_ssfn(context.model) else same_state(state), context.model)

    def _record(self, state: State, retention: Retention) -> dict[str, float]:
        context = self.context
        record = {"rows": context.examples.size, "digest": context.examples.digest.digest} | context.record
        record |= {"world_size": context.args.world_size, "replay_rows": len(state.replay or ())}
        record |= from_main(stamp(context.config.note)) | self._change_record()
        record = with_drift(record | retention.result(learned_labels(context.model, state)))
        history = abridged([*state.tasks, record])
        ledger = context.changes.ledger if context.changes else context.ledger
        edits = context.previous.edits if context.previous else []
        calibration = context.previous.calibration if context.previous else None
        attach(context.model, replace(state, tasks=history, ledger=ledger, edits=edits, calibration=calibration))
        if calibration:
            logger.warning(STALE)
        return metrics_of(history)

    def _change_record(self) -> dict[str, Any]:
        if not (changes := self.context.changes):
            return {}
        record = changes.record() | ({"labels_left": left} if (left := changes.remainders()) else {})
        if changes.corrected and self.task_type.has_labels:
            corrected = replace(changes.new.only(changes.corrected), names=self.task_type.names)
            given = [target for target in changes.given.targets if target is not None]
            found = self.task_type.comparable(corrected.predictions(self.context.inference), given)
            pairs = zip(found, corrected.targets, strict=True)
            is_wrong = (not self.task_type.is_right(ours, target) for ours, target in pairs)
            self.mistaken = [changes.positions[at] for at in compress(changes.corrected, is_wrong)]
            record["corrections_right"] = len(corrected) - len(self.mistaken)
        return record


def _unlearn_emptied_labels(context: TaskContext) -> None:
    """A fine-tuned model's label whose rows have all been corrected has nothing left to keep."""
    if not (context.previous and context.changes and "counts" in context.statistics):
        return
    counts = dict(zip(context.previous.labels, context.statistics["counts"].tolist(), strict=True))
    lost, left = label_rows(context.examples, context.changes.withdrawn), context.changes.remainders()
    context.learned = [name for name in context.learned if left.get(name, 1) or counts[name] - lost[name] >= 1]
    context.has_old = bool(context.learned)
