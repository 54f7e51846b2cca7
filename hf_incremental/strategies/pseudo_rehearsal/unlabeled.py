"""Inputs that the model sees in use stand in for its old examples, under the labels that it gives them."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.architecture import is_stock
from hf_incremental.data.examples import Examples
from hf_incremental.data.inputs import Record
from hf_incremental.data.padding import MASK, Batch
from hf_incremental.data.sampling import sampled, shuffled
from hf_incremental.data.stored import table_of
from hf_incremental.errors import IncrementalError
from hf_incremental.head import head_inputs
from hf_incremental.state import State
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.replay.memory import PLACES_PER_HELD_ROW
from hf_incremental.strategies.replay.schedule import replay_draws
from hf_incremental.strategies.replay.strategy import budget_of

MAX_HELD_ROWS = 256
COMPARED_ROWS = 1024
MIN_ROWS, MAX_NEW_SHARE = 20, 0.6
Screen = Callable[[TaskContext, Examples], Tensor]
"""Which of these examples the task would label otherwise."""


class UnlabeledReplay(Strategy):
    """They are examples of task 0, which is what a model knew before its first. List it after `Replay`."""

    settings = ("unlabeled_dataset",)

    def __init__(self, screen: Screen | None = None) -> None:
        self._screen, self._has_selected = screen, False

    def select_examples(self, context: TaskContext) -> None:
        self._has_selected, fresh = True, _records(context)
        if context.self_labelled is not None and len(fresh) < MIN_ROWS and not context.previous:
            refuse_unprotected(context, f"its old data, and only {len(fresh)} unlabelled inputs")
        if fresh or context.pseudo_labelled:
            stored = context.replayed + context.held_out
            pseudo_labelled = [record for record in stored if not record["task"]] + fresh
            if self._screen:
                is_new = self._screen(context, context.examples.from_records(pseudo_labelled)).tolist()
                pseudo_labelled = [record for record, found in zip(pseudo_labelled, is_new, strict=True) if not found]
                context.record |= {"unlabeled_left_out": sum(is_new)} if fresh else {}
            kept = [record for record in stored if record["task"]] + pseudo_labelled
            context.replayed = [record for record in kept if not record["held_out"]]
            context.held_out = [record for record in kept if record["held_out"]]
            if fresh:
                context.replay_draws = replay_draws(len(context.new), len(context.replayed))

    def consolidate(self, context: TaskContext, state: State) -> None:
        """`prepare` cannot know which inputs belong to labels to come. So it stores many, for a task to screen."""
        if self._has_selected or not (records := _records(context, budget_of(context, "replay_rows"))):
            return
        if context.config.replay == "none":
            logging.getLogger(__name__).warning(
                "Under replay 'none' the inputs are not stored, so any of labels to come would count as old. "
                "Give them to the next task too."
            )
        else:
            labelled = state.replay.to_list() if state.replay else []
            is_own = context.changes is not None
            state.replay = table_of([one for one in labelled if is_own or one["task"] < context.number] + records)
            held = sum(record["held_out"] for record in records)
            context.record["rows_set_aside"] = held + context.record.get("rows_set_aside", 0) * is_own


def _records(context: TaskContext, limit: int | None = None) -> list[Record]:
    if (examples := context.self_labelled) is None:
        return []
    # The task has the last word on its own inputs.
    taught, keys = {*context.changes.given.inputs.identities} if context.changes else set(), examples.inputs.identities
    places = {keys[at]: at for at in shuffled(len(keys), context.args.seed) if keys[at] not in taught}
    order = list(places.values())[:limit]
    held = min(MAX_HELD_ROWS, len(order) // PLACES_PER_HELD_ROW)
    context.record["rows_unlabeled"] = len(order)
    return examples.records(order[:held], held_out=True) + examples.records(order[held:])


def like_new_labels(context: TaskContext, old: Examples) -> Tensor:
    """For a single-label classifier."""
    new = context.examples.only(sampled(len(context.examples), COMPARED_ROWS))
    added = sorted(new.labels().difference(context.learned))
    return _alike(context, new, torch.tensor([[target == label for label in added] for target in new.targets]), old)


def like_new_rows(context: TaskContext, old: Examples) -> Tensor:
    """For outputs that do not compete. If most inputs are like the task's, it brings no new kind, and all stay."""
    new = context.examples.only(sampled(len(context.examples), COMPARED_ROWS))
    found = _alike(context, new, torch.ones(len(new), 1, dtype=torch.bool), old)
    return found & (found.float().mean() < MAX_NEW_SHARE)


def _alike(context: TaskContext, new: Examples, groups: Tensor, old: Examples) -> Tensor:
    """Three in four inputs that belong to one of `new`'s `groups` would score above the lower quartile of that group's
    own examples, and hardly any other. That tells how many of the likeliest there are."""
    found = torch.zeros(len(old), dtype=torch.bool)
    for part in torch.arange(len(old)).tensor_split(-(-len(old) // COMPARED_ROWS)) if groups.any() else ():
        inputs, targets = (new.then(old.only(part.tolist())).inputs, functional.pad(groups, (0, 0, 0, len(part))))
        features = context.inference.map(inputs, partial(_early_features, context), "Screening inputs")
        scores = left_out_scores(torch.stack(features), targets)
        # In units of each group's quartile, since those with few examples score lower.
        scores = (scores / scores.where(targets, torch.nan).nanquantile(0.25, 0).clamp(min=0.05)).amax(1)[len(new) :]
        found[part[scores.argsort(descending=True)[: round(int((scores >= 1).sum()) / 0.75)]]] = True
    return found


def _early_features(context: TaskContext, batch: Batch) -> Tensor:
    """A trained encoder's last layers keep little but what its labels need, so texts are compared earlier."""
    model, task = context.model, context.task_type
    if not is_stock(model) or MASK not in batch or "input_ids" not in batch:
        return task.features(model, batch).float().cpu()
    with head_inputs(model) as seen:
        states = model(**batch, output_hidden_states=True).get("hidden_states")
    if not states or (early := states[len(states) // 3]).shape[:2] != batch[MASK].shape:
        return task.pooled(seen[0], batch).float().cpu()
    return ((early.float() * batch[MASK][..., None]).sum(1) / batch[MASK].sum(1, keepdim=True)).cpu()


def left_out_scores(features: Tensor, targets: Tensor) -> Tensor:
    """Each row's prediction by a ridge regression on all the others."""
    groups = torch.cat([torch.zeros(len(targets), 1), targets], 1).argmax(1)
    whiten = LabelStatistics.empty(features.shape[1]).add(features, groups).whitening()
    inputs = ((features - features.mean(0)) @ whiten).double()
    kernel = inputs @ inputs.T / inputs.square().sum(1).mean().clamp(min=1e-30)
    # The constant stands for a bias.
    inverse = torch.linalg.inv(kernel + 1 + torch.eye(len(kernel)))
    return targets.double() - inverse @ targets.double() / inverse.diagonal()[:, None]


def refuse_unprotected(context: TaskContext, what: str) -> None:
    if not context.config.allow_forgetting:
        raise IncrementalError(
            f"The model has no examples of {what}, so training would lose much of what it knows. Give it some 200 "
            "inputs that it sees in use, without labels, as --unlabeled or `unlabeled_dataset`, or run `prepare` on "
            "old rows. To train all the same, set `allow_forgetting`."
        )
