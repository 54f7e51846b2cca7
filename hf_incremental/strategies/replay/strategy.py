"""Hold some of a task's examples out, mix stored ones into its epochs, and choose which to store."""

import math
from collections import Counter

import torch

from hf_incremental.config import DEFAULT_REPLAY_PER_LABEL, DEFAULT_REPLAY_ROWS
from hf_incremental.data.examples import FeaturesAndLosses, SampledExamples
from hf_incremental.data.inputs import Record
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.data.stored import table_of
from hf_incremental.data.streams import content_of
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.replay.border_control import BorderControl
from hf_incremental.strategies.replay.default_mix import CoreAndBorder
from hf_incremental.strategies.replay.fdr import FractionalDataRetention
from hf_incremental.strategies.replay.memory import PLACES_PER_HELD_ROW, keep, places, to_hold_out
from hf_incremental.strategies.replay.schedule import replay_draws
from hf_incremental.strategies.replay.selection import RandomRows, Selection

# At most one in so many examples is held out: to measure forgetting, and where protection adapts to it.
ONE_IN, ADAPTIVE_ONE_IN = 50, 20
MAX_HELD_ROWS = 32


def budget_of(context: TaskContext, name: str) -> int:
    """`name` is "replay_per_label" or "replay_rows"."""
    default = DEFAULT_REPLAY_ROWS if name == "replay_rows" else DEFAULT_REPLAY_PER_LABEL
    return getattr(context.config, name) or (context.previous and context.previous.settings[name]) or default


class Replay(Strategy):
    """The budget is `per_label`, or else in all. Examples of one label each may `rest` in tasks that need few."""

    def __init__(self, per_label: bool = False, rest: bool = False, default: type[Selection] = CoreAndBorder) -> None:
        self._default = default
        self._budget, self._rests = "replay_per_label" if per_label else "replay_rows", rest
        self.settings = ("replay", self._budget, "fdr_fraction", "border_top_k")
        self._resting: list[Record] = []
        self._has_selected = False

    def select_examples(self, context: TaskContext) -> None:
        self._hold_out(context)
        selection = self._selection(context)
        if self._rests and not selection.appends and context.self_labelled is None:
            self._rest(context, selection.per_label)
        stored = len(context.replayed)
        context.replay_draws = stored if selection.appends else replay_draws(len(context.new), stored)

    def consolidate(self, context: TaskContext, state: State) -> None:
        if not self._has_selected:
            # Later tasks need held-out examples, also where this one trains nothing.
            self._hold_out(context)
        state.settings[self._budget] = budget_of(context, self._budget)
        if context.config.replay != "none" and len(examples := context.training):
            stored, trim = (context.replayed, context.held_out), getattr(context.config, self._budget) is not None
            # Self-labelled examples come in any number.
            trim = trim or bool(context.pseudo_labelled)
            selection, blank = self._selection(context), torch.zeros(len(examples))
            is_random = isinstance(selection, RandomRows)
            found = FeaturesAndLosses(blank[:, None], blank) if is_random else context.trained_features()
            kept = keep(selection, examples, found, stored, context.number, trim)
            state.replay = table_of(records) if (records := kept[0] + self._resting + kept[1]) else None

    def _selection(self, context: TaskContext) -> Selection:
        config, budget, seed = context.config, budget_of(context, self._budget), context.args.seed
        if config.replay == "fdr":
            return FractionalDataRetention(budget, config.fdr_fraction, seed)
        if config.replay == "border_control":
            return BorderControl(budget, config.border_top_k)
        return RandomRows(budget, seed) if config.replay == "random" else self._default(budget, seed)

    def _hold_out(self, context: TaskContext) -> None:
        examples, selection, self._has_selected = context.examples, self._selection(context), True
        tasks = 1 + len({record["task"] for record in context.replayed})
        limit = 0 if selection.appends else places(selection, examples, tasks) // PLACES_PER_HELD_ROW
        one_in = ADAPTIVE_ONE_IN if context.config.adapts(context.protection) else ONE_IN
        if held := self._to_hold_out(context, limit, one_in):
            context.held_out += examples.records(held, context.number, held_out=True)
            context.new = examples.without(held)
            context.record["rows_set_aside"] = len(held)

    def _to_hold_out(self, context: TaskContext, limit: int, one_in: int) -> list[int]:
        stores = context.config.replay != "none" and len(context.examples)
        return to_hold_out(context.examples, limit, one_in, context.args.seed, context.ledger) if stores else []

    def _rest(self, context: TaskContext, per_label: int) -> None:
        """Examples that no step would draw need not be read either, so a task's cost does not follow the history.
        All stay in play that must compete for places: those of the task's labels, and those over budget."""
        args, stored, labels = context.args, context.replayed, context.examples.labels()
        draws = replay_draws(len(context.new), len(stored))
        steps = args.max_steps * context.step_rows / (len(context.new) + draws)
        count = draws * max(2, math.ceil(steps if args.max_steps > 0 else args.num_train_epochs))
        sizes = Counter(record["label"] for record in stored + context.held_out)
        free = {label for label, size in sizes.items() if label not in labels and size <= per_label}
        order = [at for at in shuffled(len(stored), args.seed + context.number) if stored[at]["label"] in free]
        turn = dict(zip(order, turns(stored[at]["label"] for at in order), strict=True))
        resting = set(sorted(order, key=turn.__getitem__)[count:])
        self._resting = [record for at, record in enumerate(stored) if at in resting]
        context.replayed = [record for at, record in enumerate(stored) if at not in resting]


class SampleReplay(Replay):
    """For a data set that `Trainer`'s own loader serves. Another strategy must train on the stored examples."""

    def select_examples(self, context: TaskContext) -> None:
        self._hold_out(context)

    def _to_hold_out(self, context: TaskContext, limit: int, one_in: int) -> list[int]:
        examples, limit = context.examples, min(limit, MAX_HELD_ROWS)
        if not isinstance(examples, SampledExamples):
            return list(range(min(limit, len(examples) // PLACES_PER_HELD_ROW)))
        if context.config.replay == "none" and not context.config.adapts(context.protection):
            return []
        # An item that has a twin would be trained on all the same.
        keys = {origin: content_of(examples.items[origin]) for origin in examples.origins}
        copies = Counter(keys.values())
        count = min(limit, examples.size // one_in, len(copies) // 2)
        held = [origin for origin, key in keys.items() if copies[key] == 1][:count]
        return [at for at, origin in enumerate(examples.origins) if origin in held]
