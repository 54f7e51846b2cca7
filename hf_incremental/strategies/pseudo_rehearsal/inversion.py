"""Statistics for the labels of a classifier that was trained without this package, and whose rows are gone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data import Batch, Batchable, evaluating
from hf_incremental.data.padding import split
from hf_incremental.head import head_inputs, row_features

INPUTS = 400
INPUTS_PER_LABEL = (6, 32)
BATCH_ROWS = 64
TOKENS = 10
STEPS = 12
# As a share of the inputs' standard deviation.
STEP_SIZE = 1 / 6

Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


def inverted_features(
    model: Any, rows: Batchable, labels: Tensor, seed: int, progress: str | None = None
) -> tuple[Tensor, Tensor]:
    """Features and label ids that stand in for the old rows of `labels`.

    Random inputs are moved by gradient descent toward each label. They never become texts, but their features pass
    through the region where the old rows' features lay. Every step at which the model gives the label is kept: the
    end points alone lie too close together.
    """
    targets = labels.repeat_interleave(int(np.clip(INPUTS // len(labels), *INPUTS_PER_LABEL)))
    generator = torch.Generator().manual_seed(seed)
    example = split(rows.batch([0]))[0]
    found = []
    with evaluating(model), fast_inference(model):
        for wanted in tqdm(targets.split(BATCH_ROWS), desc=progress, disable=not progress, leave=False):
            if "input_ids" in example:
                start, forward = _random_tokens(model, example["input_ids"], len(wanted), generator)
            else:
                key = next(key for key, value in example.items() if value.is_floating_point())
                start = rows.batch(torch.randint(len(rows), (len(wanted),), generator=generator).tolist())[key]
                forward = partial(_with_input, model, key)
            found.append(_descend(forward, start.to(model.device), wanted.to(model.device)))
    features, ids = zip(*found, strict=True)
    return torch.cat(features).cpu(), torch.cat(ids).cpu()


@torch.enable_grad()
def _descend(forward: Forward, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    step, velocity = STEP_SIZE * inputs.std(), torch.zeros_like(inputs)
    path, given = [], []
    for steps_left in reversed(range(STEPS)):
        features, logits = forward(inputs.requires_grad_())
        path.append(features.detach())
        given.append(logits.argmax(1) == targets)
        if steps_left:
            gradient = torch.autograd.grad(functional.cross_entropy(logits, targets, reduction="sum"), inputs)[0]
            velocity = velocity / 2 + gradient.sign()
            inputs = inputs.detach() - step * velocity
    kept = torch.stack(given)
    # A label that the descent never reached keeps its nearest attempts, or it would be lost.
    kept[-1] |= ~torch.isin(targets, targets[kept.any(0)])
    return torch.stack(path)[kept], targets.expand_as(kept)[kept]


def _run(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    with head_inputs(model) as seen:
        logits = model(**batch)["logits"].float()
    return row_features(model, seen[0], batch), logits


def _with_input(model: Any, key: str, values: Tensor) -> tuple[Tensor, Tensor]:
    return _run(model, {key: values.to(model.dtype)})


def _random_tokens(model: Any, real: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Forward]:
    """Embeddings of random tokens, to go between a real row's first and last, which the model pools at."""
    table = model.get_input_embeddings()
    frame = torch.cat([real[:1], real[len(real) // 2].repeat(TOKENS - 2), real[-1:]]).repeat(count, 1)
    tokens = torch.randint(len(table.weight), (count, TOKENS - 2), generator=generator)

    def forward(embeddings: Tensor) -> tuple[Tensor, Tensor]:
        def insert(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return torch.cat([output[:, :1], embeddings.to(output), output[:, -1:]], 1)

        # Not through `inputs_embeds`, which BART's classifier refuses.
        with ExitStack() as hooks:
            for module in model.modules():
                if getattr(module, "weight", None) is table.weight:
                    hooks.enter_context(module.register_forward_hook(insert))
            return _run(model, {"input_ids": frame.to(model.device)})

    return table(tokens.to(table.weight.device)).detach().float(), forward
