"""Measure each task's importance, and add it to that of the earlier ones."""

from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor

from hf_incremental.backend.sharding import is_sharded
from hf_incremental.data.examples import Examples
from hf_incremental.data.sampling import shuffled
from hf_incremental.errors import IncrementalError
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.fisher.diagonal import fisher_of
from hf_incremental.strategies.fisher.importance import Importance
from hf_incremental.strategies.fisher.sharded import ShardedFisher

# Importance is measured on a sample, so that its cost does not grow with the task.
MIN_ROWS, MAX_ROWS = 16, 256
# Importance that no protection has asked for is only stored, and should cost little beside the task.
SPARE_TOKENS, SPARE_ONE_IN = 1024, 32


class FisherInformation(Strategy):
    """`substitute` gives examples that show which weights the model needs, where none of its old ones are at hand.
    `max_tokens` bounds the sample where each token is an example. `exempt` parameters are never held in place."""

    settings = ("protect",)

    def __init__(
        self,
        substitute: Callable[[TaskContext], Examples] = lambda context: context.new,
        max_tokens: int | None = None,
        exempt: Container[str] = (),
    ) -> None:
        self._substitute, self._max_tokens, self._exempt = substitute, max_tokens, exempt
        self._earlier: Importance | None = None

    def before_task(self, context: TaskContext) -> None:
        self._earlier, tasks = self._stored(context), context.previous.tasks if context.previous else []
        # That of a model which was prepared without data is from random inputs.
        is_known = self._trainable(context) and any(task["rows"] or task["replay_rows"] for task in tasks)
        if context.has_old and context.config.protect != "none" and not is_known:
            old = context.examples.from_records(context.replayed) if context.replayed else self._substitute(context)
            # The head has not grown yet.
            self._earlier = self._earlier.plus(self._fisher(context, replace(old, names=context.task_type.names)))

    def to_hold(self, context: TaskContext) -> Importance:
        """The importance of the weights that shut-off or EWC may hold in place."""
        trainable = self._trainable(context)
        found = trainable.only({name for name in trainable if name not in self._exempt and context.has_old})
        if context.has_old and not found and context.config.protect != "auto":
            raise IncrementalError(
                f"protect={context.config.protect!r} has no weights to hold: none of the trainable ones has any "
                "importance. Run `prepare` on old rows first, or use protect='auto'."
            )
        return found

    def consolidate(self, context: TaskContext, state: State) -> None:
        if context.config.protect != "none":
            examples = context.new if len(context.new) else self._substitute(context)
            state.importance = (self._earlier or self._stored(context)).plus(self._fisher(context, examples)).tensors

    def _stored(self, context: TaskContext) -> Importance:
        stored = Importance(context.previous.importance if context.previous else {}, context.number - 1)
        # Behind a new adapter the weights have other names, and what was stored of them is of no more use.
        return stored.only(dict(context.model.named_parameters()))

    def _trainable(self, context: TaskContext) -> Importance:
        names = {name for name, parameter in context.model.named_parameters() if parameter.requires_grad}
        return (self._earlier or Importance({})).only(names)

    def _fisher(self, context: TaskContext, examples: Examples) -> Mapping[str, Tensor]:
        args, inference, order = context.args, context.inference, shuffled(len(examples), context.args.seed)[:MAX_ROWS]
        if not order:
            return {}
        tokens, count = examples.lengths[order].cumsum(), MAX_ROWS
        if self._max_tokens:
            count = int((tokens <= self._max_tokens).sum())
        elif self._earlier is not None and not context.protection:
            spare = int((tokens <= SPARE_TOKENS).sum()) if tokens.any() else 0
            count = max(context.examples.size // SPARE_ONE_IN, spare)
        # Without a loss scale, float16 would round small gradients to zero.
        with nullcontext() if args.fp16 else inference.autocast():
            progress = inference.progress("Computing Fisher information")
            positions = order[: max(MIN_ROWS, count)]
            if is_sharded(context.model):
                return ShardedFisher(examples, positions, progress)
            return fisher_of(examples, positions, args.per_device_train_batch_size, progress)


class FisherOfConversations(FisherInformation):
    """For a chat model, whose `substitute` shows what it knows better than any task's examples. It is measured anew in
    each task that holds weights in place, and never stored."""

    def before_task(self, context: TaskContext) -> None:
        if context.protection:
            old = self._substitute(context).then(context.examples.from_records(context.replayed))
            self._earlier = Importance({}).plus(self._fisher(context, old))

    def consolidate(self, context: TaskContext, state: State) -> None:
        pass
