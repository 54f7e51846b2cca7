"""One task of fine-tuning: what happens before the training loop, and what follows it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from hf_incremental.checkpoint.fingerprint import fingerprint
from hf_incremental.checkpoint.state import State
from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, DEFAULT_REPLAY_ROWS, IncrementalConfig
from hf_incremental.data import Batch
from hf_incremental.data.digests import DatasetDigest
from hf_incremental.data.sampling import shuffled
from hf_incremental.errors import IncrementalError
from hf_incremental.strategies.fisher.diagonal import fisher_of
from hf_incremental.strategies.fisher.importance import Importance
from hf_incremental.strategies.replay.border_control import BorderControl
from hf_incremental.strategies.replay.buffer import ReplayBuffer, beside, records_of
from hf_incremental.strategies.replay.candidates import FeaturesAndLosses, read
from hf_incremental.strategies.replay.default_mix import CoreAndBorder
from hf_incremental.strategies.replay.fdr import FractionalDataRetention
from hf_incremental.strategies.replay.selection import RandomRows, Selection
from hf_incremental.tasks import Examples, TaskType
from hf_incremental.trainer.protection import Protection
from hf_incremental.trainer.setting import Setting

IMPORTANCE_ROWS = 256
IMPORTANCE_TOKENS = 8192
MIN_IMPORTANCE_ROWS = 16
SPARE_TOKENS, SPARE_ONE_IN = 1024, 32
# At most one in so many rows is set aside: to measure retention, and where protection adapts to it.
ONE_IN, ADAPTIVE_ONE_IN = 50, 20


class FinetuneTask(ABC):
    """Creating it leaves the model as it is, and `start` readies the model for the training loop."""

    given: Examples
    """The task's rows, or a sample of them."""
    new: Examples
    """Those of them that are trained on."""
    rows: Examples
    """`new`, followed by the replay rows."""
    size: int
    """How many rows the task has."""
    has_old: bool
    """Whether the model has anything to forget."""
    needs_loop = True
    draws = 0
    """Replay rows that an epoch has besides the new ones."""

    def __init__(self, model: Any, kind: TaskType, state: State | None, setting: Setting) -> None:
        if state and state.task != kind.flag:
            raise IncrementalError(
                f"The model's incremental state is for {state.task}, and this task is {kind.flag}. Load the model "
                "with the class that it was saved from, or set `incremental_state` to 'none'."
            )
        config = setting.config
        budget_name, default = (
            ("replay_per_label", DEFAULT_REPLAY_PER_LABEL) if kind.has_labels else ("replay_rows", DEFAULT_REPLAY_ROWS)
        )
        self._given_budget = getattr(config, budget_name)
        if not config.stores_rows(state.settings if state else None):
            config = replace(config, replay="none")
        budget = self._given_budget or (state and state.settings[budget_name]) or default
        self._settings = asdict(config) | {budget_name: budget}
        self.model, self.kind, self.state, self.setting = model, kind, state, replace(setting, config=config)
        self.number = len(state.tasks) + 1 if state else 1
        stored = state.replay if state and config.replay != "none" else None
        self.buffer = ReplayBuffer(_selection(config, budget, setting.args.seed), stored)
        self.protection = Protection(config, kind.is_language)

    def _divide(self, given: Examples) -> None:
        """Take the task's rows, and set some aside."""
        self.given, self.digest = given, DatasetDigest(given.rows, given.contents()).digest
        self.buffer.give_way(given)
        aside = self._set_aside(given) if len(given) else []
        self.buffer.held = self.buffer.held + records_of(given, aside, self.number, held_out=True)
        self.new = given.only(sorted(set(range(len(given))).difference(aside))) if aside else given
        self.rows = self.new.then(beside(given, self.buffer.replayed))

    def _set_aside(self, given: Examples) -> list[int]:
        if self.setting.config.replay == "none":
            return []
        return self.buffer.to_set_aside(given, self._one_in, self.setting.args.seed)

    @property
    def _one_in(self) -> int:
        return ADAPTIVE_ONE_IN if self.protection.adapts else ONE_IN

    @property
    def id(self) -> str:
        """Tells this task's intermediate checkpoints from those that another left in the same folder."""
        return f"{self.state.id if self.state else 'first'} {self.digest}"

    def start(self) -> None:
        trainable = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        self._importance = Importance(self.state.importance if self.state else {})
        # Behind a new adapter the weights have other names, and what was stored of them is of no more use.
        self._importance = self._importance.only(dict(self.model.named_parameters()))
        wanted = self.has_old and self.setting.config.protect != "none" and not self.setting.preparing
        if wanted and not (trainable.intersection(self._importance) and self._knows_old_rows):
            old = beside(self.given, self.buffer.replayed) if self.buffer.replayed else self._stand_ins()
            self._importance = self._importance.plus(self._fisher(old)) if len(old) else self._importance
        self._ready()
        if self.has_old and not self.setting.preparing:
            self.protection.hold(self.model, self._importance.only(trainable - self._exempt()))

    @property
    def _knows_old_rows(self) -> bool:
        return bool(self.state and any(task["rows"] for task in self.state.tasks)) or self.kind.is_language

    @abstractmethod
    def _stand_ins(self) -> Examples:
        """Rows that show which weights the model needs, where none of its old rows are at hand."""

    @abstractmethod
    def _ready(self) -> None:
        """Note what the model does now, and give it the outputs that the task needs."""

    def _exempt(self) -> set[str]:
        """The parameters that are not held in place."""
        return set()

    @contextmanager
    def training(self) -> Iterator[None]:
        """The model as the training loop needs it."""
        yield

    @abstractmethod
    def amount(self, batch: Batch) -> Tensor | int:
        """How much a batch counts in its step."""

    def _read(self, description: str) -> FeaturesAndLosses:
        with self.setting.autocast():
            return read(self.model, self.rows, self.setting.progress(description))

    @abstractmethod
    def _consolidate(self) -> tuple[dict[str, Tensor], FeaturesAndLosses | None]:
        """The statistics to store, and the model's reading of `rows` if that took one."""

    def finish(self) -> State:
        """Consolidate the trained weights. The caller adds the task to the history."""
        config = self.setting.config
        statistics, reading = self._consolidate()
        # A copy, so that an interrupted `finish` can be run again.
        buffer = copy.copy(self.buffer)
        keeps = config.replay != "none" and len(self.rows) > 0
        if keeps:
            reading = reading or self._read("Consolidating")
            buffer.keep(self.rows, reading, self.number, trim=self._given_budget is not None)
        importance = self._importance
        if config.protect != "none" and len(weighed := self.new if len(self.new) else self._stand_ins()):
            importance = importance.plus(self._fisher(weighed))
        return State(
            method="finetune",
            task=self.kind.flag,
            labels=self.kind.names(self.model),
            settings=self._settings,
            tasks=self.state.tasks if self.state else [],
            fingerprint=fingerprint(self.model),
            importance={} if config.protect == "none" else importance.tensors,
            statistics=statistics,
            replay=buffer.rows if keeps and len(buffer) else None,
        )

    def _fisher(self, rows: Examples) -> dict[str, Tensor]:
        args = self.setting.args
        order = shuffled(len(rows), args.seed)[:IMPORTANCE_ROWS]
        # A long row holds many examples.
        tokens = rows.lengths[order].cumsum()
        if self.kind.is_language:
            count = int((tokens <= IMPORTANCE_TOKENS).sum())
        elif self.protection.method or self.setting.preparing:
            count = IMPORTANCE_ROWS
        else:
            # Importance that no protection asked for is only stored, and should cost little beside the task.
            count = max(self.size // SPARE_ONE_IN, int((tokens <= SPARE_TOKENS).sum()) if tokens.any() else 0)
        sample = order[: max(MIN_IMPORTANCE_ROWS, count)]
        # Without a loss scale, float16 would round small gradients to zero.
        with nullcontext() if args.fp16 else self.setting.autocast():
            progress = self.setting.progress("Weighing")
            return fisher_of(self.model, rows, sample, args.per_device_train_batch_size, progress)


def _selection(config: IncrementalConfig, budget: int, seed: int) -> Selection:
    if config.replay == "fdr":
        return FractionalDataRetention(budget, config.fdr_fraction, seed)
    if config.replay == "border_control":
        return BorderControl(budget, config.border_top_k)
    return RandomRows(budget, seed) if config.replay == "random" else CoreAndBorder(budget, seed)
