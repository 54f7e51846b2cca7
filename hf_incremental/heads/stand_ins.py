"""Inputs that stand in for the old rows of a classifier that was trained without this package."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.rows import Batch, Rows, sweep
from hf_incremental.rows.padding import split

ROWS = 512
ROWS_PER_LABEL = (6, 64)
TOKENS = 10
MAX_STEPS = 20
CONFIDENCE = 0.9
# Each step moves an input by this share of the inputs' standard deviation.
STEP_SIZE = 0.25


@dataclass
class StandIns:
    """Rows of equal length under one input name, and the label that the model gives each."""

    key: str
    inputs: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        self.lengths = np.full(len(self), self.inputs.shape[1] if self.key == "inputs_embeds" else 0)

    def __len__(self) -> int:
        return len(self.inputs)

    def batch(self, positions: Sequence[int]) -> Batch:
        return {self.key: self.inputs[list(positions)]}


def make_stand_ins(model: Any, rows: Rows, labels: Tensor, seed: int, progress: str | None = None) -> StandIns:
    """Move random inputs by gradient descent until the model is sure that each is an example of one of `labels`.

    They are not texts, but their features lie where the old rows' features did, which is all that the head needs.
    Those that the model does not end up giving their label are left out.
    """
    per_label = int(np.clip(ROWS // len(labels), *ROWS_PER_LABEL))
    generator = torch.Generator().manual_seed(seed)
    start = _starting_points(model, rows, labels.repeat_interleave(per_label), generator)
    step = STEP_SIZE * float(start.inputs.std())
    reached = torch.zeros(len(start), dtype=torch.bool)
    for positions, batch in sweep(model, start, max_rows=64, progress=progress):
        inputs, targets = batch[start.key], start.labels[positions].to(batch[start.key].device)
        reached[positions] = _descend(model, start.key, inputs, targets, step).cpu()
        start.inputs[positions] = inputs.to(start.inputs)
    return StandIns(start.key, start.inputs[reached], start.labels[reached])


def _starting_points(model: Any, rows: Rows, labels: Tensor, generator: torch.Generator) -> StandIns:
    example = split(rows.batch([0]))[0]
    if "input_ids" not in example:
        key = next(key for key, value in example.items() if value.is_floating_point())
        positions = torch.randint(len(rows), (len(labels),), generator=generator).tolist()
        return StandIns(key, rows.batch(positions)[key].float(), labels)
    embeddings = model.get_input_embeddings()
    ids = torch.randint(len(embeddings.weight), (len(labels), TOKENS), generator=generator)
    # A real row's first and last tokens are the markers that the model pools at.
    ids[:, 0], ids[:, -1] = example["input_ids"][0], example["input_ids"][-1]
    return StandIns("inputs_embeds", embeddings(ids.to(embeddings.weight.device)).detach().float().cpu(), labels)


@torch.enable_grad()
def _descend(model: Any, key: str, inputs: Tensor, targets: Tensor, step: float) -> Tensor:
    """Change `inputs` in place, and return which of them the model now gives their target."""
    free = slice(1, -1) if key == "inputs_embeds" else slice(None)
    active = torch.arange(len(inputs), device=inputs.device)
    velocity = torch.zeros_like(inputs)
    reached = torch.zeros_like(targets, dtype=torch.bool)
    for steps_left in reversed(range(MAX_STEPS)):
        moving = inputs[active].requires_grad_()
        logits = model(**{key: moving})["logits"].float()
        losses = functional.cross_entropy(logits, targets[active], reduction="none")
        reached[active] = logits.argmax(1) == targets[active]
        unsure = (-losses).exp() < CONFIDENCE
        if not steps_left or not unsure.any():
            break
        gradient = torch.autograd.grad(losses.sum(), moving)[0][unsure]
        active = active[unsure]
        velocity[active] = velocity[active] / 2 + gradient.sign()
        inputs[active, free] -= step / 1.5 * velocity[active, free]
    return reached
