"""A task of a tagger, whose rows may call the entities of other tasks "O"."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.backend.distributed import sum_in_place
from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data import Batch, inference_batches
from hf_incremental.data.padding import IGNORED, spread
from hf_incremental.data.streams import row_values
from hf_incremental.files.table import quoted
from hf_incremental.head import find_head, head_values, set_head, silenced
from hf_incremental.strategies.distillation.token_losses import merged
from hf_incremental.strategies.replay.candidates import FeaturesAndLosses
from hf_incremental.tasks.tagging import OUTSIDE, entity_type, unpadded
from hf_incremental.trainer.head_task import HeadTask

# Against `distill_weight`, whose default suits a classifier's features.
DISTILL_SCALE = 1 / 3


class TaggingTask(HeadTask):
    def _ready(self) -> None:
        if self.setting.preparing:
            return
        self._grow_head()
        names = self.given.names
        self._outside = next((names.index(name) for name in OUTSIDE if name in names), None)
        is_old = self._is_old
        if self.has_old:
            self._note_previous(~is_old)
        self._tasks = torch.tensor([self.number] * len(self.new) + [record["task"] for record in self.buffer.replayed])
        annotated = self._annotated()
        is_entity = torch.arange(len(names)) != (-1 if self._outside is None else self._outside)
        self._unsaid = ~annotated & (is_old | annotated[self.number]) & is_entity
        """For each task, the tags that its "O" may stand for."""
        self._untaught = (~is_old & is_entity).repeat(self.number + 1, 1)
        """For each task, the tags on which the previous model has no say."""
        self._untaught[self.number] |= annotated[self.number] & is_entity
        self._distils = self.has_old and self.setting.config.distill != "none"

    def _annotated(self) -> Tensor:
        """For each task, the tags of the entity types that its rows were tagged for.

        One stray tag must not turn all other entities of its type into counter-examples. So a type counts only if no
        fewer words have it than the previous model finds among those that the rows call "O".
        """
        names = self.given.names
        types = list(map(entity_type, names))
        tagged, missed = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
        for at, (task, tags) in enumerate(zip(self._tasks.tolist(), self.rows.targets, strict=True)):
            tagged.update((task, entity_type(tag)) for tag in tags if tag is not None)
            if self.has_old:
                found = self._previous[self._ends[at] : self._ends[at + 1]].argmax(1).tolist()
                missed.update((task, types[id]) for id, tag in zip(found, tags, strict=True) if tag in OUTSIDE)
        if partly := sorted(
            kind for task, kind in tagged if task == self.number and tagged[task, kind] < missed[task, kind]
        ):
            logging.getLogger(__name__).warning(
                f"The rows tag {quoted(partly, 5)} less often than the model finds them untagged, so their 'O' is not "
                "taken to rule those out."
            )
        tasks = range(self.number + 1)
        return torch.tensor([[tagged[task, kind] >= max(1, missed[task, kind]) for kind in types] for task in tasks])

    @torch.no_grad()
    def _note_previous(self, is_new: Tensor) -> None:
        self._ends = np.concatenate([[0], self.rows.lengths.cumsum()])
        self._previous = row_values(int(self._ends[-1]), len(is_new))
        with self.setting.autocast(), fast_inference(self.model):
            progress = self.setting.progress("Reading")
            for positions, batch in inference_batches(self.model, self.rows.rows, progress=progress, shared=True):
                for at, logits in zip(positions, unpadded(self.kind.logits(self.model, batch), batch), strict=True):
                    self._previous[self._ends[at] : self._ends[at + 1]] = logits.float().masked_fill(is_new, -1e4)
        sum_in_place([self._previous])

    def amount(self, batch: Batch) -> Tensor | int:
        return (batch["labels"] != IGNORED).sum()

    def terms(self, positions: list[int], inputs: Batch, loss_of: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
        labels, tasks, outside, seen = inputs["labels"], self._tasks[positions], self._outside, []
        unsaid, untaught = (
            table[tasks, None].to(labels.device, non_blocking=True) for table in (self._unsaid, self._untaught)
        )

        def amend(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
            # At the head's output, so that the model's loss and the user's own both get it.
            seen.append(logits)
            return logits if outside is None else merged(logits, outside, unsaid & (labels == outside)[..., None])

        with find_head(self.model).register_forward_hook(amend):
            loss = loss_of()
        if not self._distils:
            return loss, None
        rows = [self._previous[self._ends[at] : self._ends[at + 1]] for at in positions]
        previous = spread([row.to(labels.device, non_blocking=True) for row in rows], inputs, 0)
        present, is_replayed = seen[0].float(), (tasks < self.number).to(labels.device, non_blocking=True)
        counted = (labels != IGNORED) & is_replayed[:, None]
        if outside is not None:
            previous, present = merged(previous, outside, untaught), merged(present, outside, untaught)
            counted |= labels == outside
        divergence = functional.kl_div(present.log_softmax(-1), previous.softmax(-1), reduction="none").sum(-1)
        weight = DISTILL_SCALE * self.setting.config.distill_weight
        return loss, weight * (divergence * counted).sum() / (labels != IGNORED).sum().clamp(min=1)

    def _consolidate(self) -> tuple[dict[str, Tensor], FeaturesAndLosses | None]:
        counts = self._counts()
        if not self.setting.preparing:
            set_head(self.model, self.given.names, *silenced(*head_values(self.model), counts > 0))
        return {"counts": counts}, None
