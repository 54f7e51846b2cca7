"""Fit a tagger's new outputs to its present features, so that training need not move those far."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.backend.distributed import on_main
from hf_incremental.data import Batch
from hf_incremental.data.examples import Examples
from hf_incremental.data.padding import IGNORED
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.head import head_inputs, head_values, set_head
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext

TOKENS, OLD_TOKENS, STEPS = 16384, 4096, 60
# In tokens, on features of unit spread.
RIDGE = 0.1


class NewTagOutputs(Strategy):
    """List it after the head has grown. `unprotected` gives the old types of which there are no tagged examples,
    and `rehearsed` sentences that show them."""

    settings = ("realign_head",)

    def __init__(
        self, unprotected: Callable[[TaskContext], set[str]], rehearsed: Callable[[TaskContext], Examples]
    ) -> None:
        self._unprotected, self._rehearsed = unprotected, rehearsed

    def before_task(self, context: TaskContext) -> None:
        if not (context.config.realign_head and self._unprotected(context)):
            return
        old = context.examples.from_records(context.replayed).then(self._rehearsed(context))
        # Without old entities to tell them from, the new outputs would take all that is unlike "O".
        if len(old) and (head := _fitted_head(context, old)):
            set_head(context.model, context.examples.names, *head)


def like_new_tags(context: TaskContext, pseudo_labelled: Examples) -> Tensor:
    """The sentences in which a new type seems to be due an entity that the model has given to an old one. Where the
    model says "O", a new type is free to differ anyway."""
    if not (len(pseudo_labelled) and (head := _fitted_head(context, pseudo_labelled))):
        return torch.zeros(len(pseudo_labelled), dtype=torch.bool)
    is_entity = torch.tensor([name not in context.task_type.background for name in pseudo_labelled.names])
    return torch.tensor(
        [
            bool((is_entity[labels] & ~context.is_old[functional.linear(features, *head).argmax(1)]).any())
            for features, labels in _features(context, pseudo_labelled)
        ]
    )


def _fitted_head(context: TaskContext, old: Examples) -> tuple[Tensor, Tensor] | None:
    """With the old outputs as they are, whether or not the model's own head has grown yet."""
    names, is_old = context.examples.names, context.is_old
    outside = next((names.index(name) for name in context.task_type.background if name in context.learned), None)
    if outside is None or is_old.all():
        return None
    features, labels = map(torch.cat, zip(*_features(context, _sample(context.new, TOKENS)), strict=True))
    others, tags = map(torch.cat, zip(*_features(context, _sample(old, OLD_TOKENS)), strict=True))
    features, labels = torch.cat([features, others[tags != outside]]), torch.cat([labels, tags[tags != outside]])
    # A new type's words were "O" so far, and another type's are to stay far from it.
    weight, bias = (values[torch.arange(len(names)).where(is_old, outside)] for values in head_values(context.model))
    logits = functional.linear(features, weight, bias)
    margins = logits[:, ~is_old] - logits[:, is_old].logsumexp(1, keepdim=True)
    targets = ((~is_old).cumsum(0) * ~is_old)[labels]
    step, offset = on_main(lambda: _logistic(features, margins, targets))
    weight[~is_old] += step
    bias[~is_old] += offset
    return weight, bias


def _sample(examples: Examples, tokens: int) -> Examples:
    """Rows take turns by their tags, so that a rare one is among them."""
    order, labels_of = shuffled(len(examples)), examples.task_type.labels_of
    turn = dict(zip(order, turns(frozenset(labels_of(examples.targets[at])) for at in order), strict=True))
    order.sort(key=turn.__getitem__)
    return examples.only(order[: max(1, int((examples.lengths[order].cumsum() <= tokens).sum()))])


def _features(context: TaskContext, examples: Examples) -> list[tuple[Tensor, Tensor]]:
    """Of each example's tagged tokens, with their label ids."""

    def of_batch(batch: Batch) -> list[tuple[Tensor, Tensor]]:
        with head_inputs(context.model) as seen:
            context.task_type.outputs(context.model, batch)
        rows = zip(seen[0].float().cpu(), batch["labels"].cpu(), strict=True)
        return [(states[labels != IGNORED], labels[labels != IGNORED]) for states, labels in rows]

    return context.inference.map(examples, of_batch, "Computing features")


@torch.enable_grad()
def _logistic(features: Tensor, margins: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """What to add to the new outputs, whose `margins` are over all old ones together. Target 0 is any old output."""
    centre = features.mean(0)
    spread = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = (features - centre) / spread
    step = torch.zeros(margins.shape[1], features.shape[1], requires_grad=True)
    offset = torch.zeros(margins.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([step, offset], max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.pad(margins + functional.linear(inputs, step, offset), (1, 0))
        total = functional.cross_entropy(logits, targets, reduction="sum")
        total = total + RIDGE / 2 * (step.square().sum() + offset.square().sum())
        total.backward()
        return total.detach()

    optimizer.step(loss)
    weight = step.detach() / spread
    return weight, offset.detach() - weight @ centre
