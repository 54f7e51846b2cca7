"""Model inversion: features for the labels of a classifier whose examples are gone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data import Batch, Inference, evaluating
from hf_incremental.data.examples import Examples
from hf_incremental.data.objective import Objective
from hf_incremental.head import head_inputs

INPUTS = 400
INPUTS_PER_LABEL = (6, 32)
BATCH_ROWS = 64
TOKENS = 10
STEPS = 12
# As a share of the inputs' standard deviation.
STEP_SIZE = 1 / 6

Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


def inverted_features(inference: Inference, like: Examples, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Features and label ids that stand in for the old examples of `labels`.

    Random inputs are moved by gradient descent toward each label. They never become texts, but their features pass
    through the region where the old examples' features lay. Every step at which the model gives the label is kept: the
    end points alone lie too close together.
    """
    model, task, progress = inference.model, like.task_type, inference.progress("Generating replay data")
    targets = labels.repeat_interleave(int(np.clip(INPUTS // len(labels), *INPUTS_PER_LABEL)))
    generator, example = torch.Generator().manual_seed(seed), like.inputs.unpadded([0])[0]
    is_text, found = "input_ids" in example, []
    shape = (len(targets), TOKENS - 2) if is_text else (len(targets),)
    drawn = torch.randint(len(model.get_input_embeddings().weight if is_text else like), shape, generator=generator)
    parts = torch.arange(len(targets)).split(min(BATCH_ROWS, inference.max_rows or BATCH_ROWS))
    with inference.autocast(), evaluating(model), fast_inference(model):
        for part in tqdm(parts, progress, disable=not progress, leave=False):
            if is_text:
                start = model.get_input_embeddings()(drawn[part].to(model.device)).detach().float()
                forward = partial(_with_embeddings, task, example["input_ids"])
            else:
                key = next(key for key, value in example.items() if value.is_floating_point())
                start, forward = like.inputs.batch(drawn[part].tolist())[key], partial(_with_input, task, key)
            found.append(_descend(forward, start.to(model.device), targets[part].to(model.device)))
    path, kept = (torch.cat(parts, 1).cpu() for parts in zip(*found, strict=True))
    # A label that the descent never reached keeps its nearest attempts, or it would be lost.
    kept[-1] |= ~torch.isin(targets, targets[kept.any(0)])
    return path[kept], targets.expand_as(kept)[kept]


@torch.enable_grad()
def _descend(forward: Forward, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The features at each step, and whether the model then gave the target."""
    step, velocity = STEP_SIZE * inputs.std(list(range(1, inputs.ndim)), keepdim=True), torch.zeros_like(inputs)
    path, given = [], []
    for steps_left in reversed(range(STEPS)):
        features, logits = forward(inputs.requires_grad_())
        path.append(features.detach())
        given.append(logits.argmax(1) == targets)
        if steps_left:
            gradient = torch.autograd.grad(functional.cross_entropy(logits, targets, reduction="sum"), inputs)[0]
            velocity = velocity / 2 + gradient.sign()
            inputs = inputs.detach() - step * velocity
    return torch.stack(path), torch.stack(given)


def _run(task: Objective, batch: Batch) -> tuple[Tensor, Tensor]:
    with head_inputs(task.model) as seen:
        logits = task.model(**batch)["logits"].float()
    return task.pooled(seen[0], batch).float(), logits


def _with_input(task: Objective, key: str, values: Tensor) -> tuple[Tensor, Tensor]:
    return _run(task, {key: values.to(task.model.dtype)})


def _with_embeddings(task: Objective, real: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """They go between a `real` text's first and last token, which the model pools at."""
    frame = torch.cat([real[:1], real[len(real) // 2].repeat(TOKENS - 2), real[-1:]]).repeat(len(embeddings), 1)
    table = task.model.get_input_embeddings().weight

    def insert(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return torch.cat([output[:, :1], embeddings.to(output), output[:, -1:]], 1)

    # Not through `inputs_embeds`, which BART's classifier refuses.
    with ExitStack() as hooks:
        for module in task.model.modules():
            if getattr(module, "weight", None) is table:
                hooks.enter_context(module.register_forward_hook(insert))
        return _run(task, {"input_ids": frame.to(task.model.device)})
