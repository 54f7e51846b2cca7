"""A tagger's examples may call the entities of other tasks "O". There, the previous model has the say."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.backend.distributed import sum_in_place
from hf_incremental.data import Batch
from hf_incremental.data.padding import IGNORED, spread, unpadded
from hf_incremental.data.streams import row_values
from hf_incremental.files.table import quoted
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.token_losses import DISTILL_SCALE, merged
from hf_incremental.types import Outputs


class TagDistillation(Strategy):
    """List it after the head has grown. `entity_type` gives a tag without its prefix."""

    settings = ("distill", "distill_weight")

    def __init__(self, entity_type: Callable[[str], str]) -> None:
        self._entity_type = entity_type

    def before_task(self, context: TaskContext) -> None:
        names, number, is_old = context.examples.names, context.number, context.is_old
        self._outside = next((names.index(name) for name in context.task_type.background if name in names), None)
        if context.has_old:
            self._note_previous(context)
        self._tasks = torch.tensor([number] * len(context.new) + [record["task"] for record in context.replayed])
        annotated = self._annotated(context)
        is_entity = torch.arange(len(names)) != (-1 if self._outside is None else self._outside)
        self._unsaid = ~annotated & (is_old | annotated[number]) & is_entity
        """For each task, the tags that its "O" may stand for."""
        self._untaught = (~is_old & is_entity).repeat(number + 1, 1)
        """For each task, the tags on which the previous model has no say."""
        self._untaught[number] |= annotated[number] & is_entity

    @contextmanager
    def while_training(self, context: TaskContext) -> Iterator[None]:
        def amend(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            step, self._logits = context.step, logits
            if not (step and step.batch and step.batch["labels"].shape == logits.shape[:2]) or self._outside is None:
                return logits
            unsaid = self._unsaid[self._tasks[step.positions], None].to(logits.device, non_blocking=True)
            return merged(logits, self._outside, unsaid & (step.batch["labels"] == self._outside)[..., None])

        # At the head's output, so that the model's loss and the user's own both get it.
        with context.task_type.output_layer().register_forward_hook(amend):
            yield

    def penalty(self, context: TaskContext, batch: Batch, outputs: Outputs) -> Tensor | None:
        if not (context.has_old and context.step) or context.config.distill == "none":
            return None
        labels, positions, outside = batch["labels"], context.step.positions, self._outside
        rows = [self._previous[self._ends[at] : self._ends[at + 1]] for at in positions]
        previous, present = spread([row.to(labels.device, non_blocking=True) for row in rows], batch, 0), self._logits
        tasks = self._tasks[positions]
        counted = (labels != IGNORED) & (tasks < context.number).to(labels.device, non_blocking=True)[:, None]
        if outside is not None:
            untaught = self._untaught[tasks, None].to(labels.device, non_blocking=True)
            previous, present = merged(previous, outside, untaught), merged(present, outside, untaught)
            counted |= labels == outside
        divergence = functional.kl_div(present.float().log_softmax(-1), previous.softmax(-1), reduction="none").sum(-1)
        weight = DISTILL_SCALE * context.config.distill_weight * context.emphasis
        return weight * (divergence * counted).sum() / (labels != IGNORED).sum().clamp(min=1)

    def _annotated(self, context: TaskContext) -> Tensor:
        """For each task, the tags of the entity types that its examples were tagged for.

        One stray tag must not turn all other entities of its type into counter-examples. So a type counts only if no
        fewer words have it than the previous model finds among those that the examples call "O".
        """
        types, outside = list(map(self._entity_type, context.examples.names)), context.task_type.background
        tagged, missed = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
        for at, (task, tags) in enumerate(zip(self._tasks.tolist(), context.training.targets, strict=True)):
            tagged.update((task, self._entity_type(tag)) for tag in tags if tag is not None)
            if context.has_old:
                found = self._previous[self._ends[at] : self._ends[at + 1]].argmax(1).tolist()
                missed.update((task, types[id]) for id, tag in zip(found, tags, strict=True) if tag in outside)
        if partly := sorted(key[1] for key in tagged if key[0] == context.number and tagged[key] < missed[key]):
            logging.getLogger(__name__).warning(
                f"The rows tag {quoted(partly, 5)} less often than the model finds them untagged, so their 'O' is not "
                "taken to rule those out."
            )
        tasks = range(context.number + 1)
        return torch.tensor([[tagged[task, one] >= max(1, missed[task, one]) for one in types] for task in tasks])

    def _note_previous(self, context: TaskContext) -> None:
        self._ends = np.concatenate([[0], context.training.lengths.cumsum()])
        self._previous = row_values(int(self._ends[-1]), len(context.is_old))

        def take(positions: Tensor, batch: Batch) -> None:
            found = unpadded(context.task_type.outputs(context.model, batch)["logits"], batch)
            for at, logits in zip(positions, found, strict=True):
                self._previous[self._ends[at] : self._ends[at + 1]] = logits.float().masked_fill(~context.is_old, -1e4)

        context.inference.each_batch(context.training.inputs, take, "Computing distillation targets")
        sum_in_place([self._previous])
