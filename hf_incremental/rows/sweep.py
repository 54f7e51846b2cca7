"""Run a model over rows. Features, scores and Fisher values all come through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_incremental.rows.padding import Batch
from hf_incremental.rows.sources import Rows

# On a CPU, larger batches only add padding and leave the cache.
_BATCH_TOKENS = {"cpu": 1536}
_ACCELERATOR_BATCH_TOKENS = 16384
_ROWS_WITHOUT_LENGTH = 16


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout off, and give each module its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def on_device(batch: Batch, like: Tensor) -> Batch:
    """Real-valued inputs also take the model's precision. Targets keep theirs."""
    return {
        key: value.to(
            like.device,
            like.dtype if value.is_floating_point() and key != "labels" else None,
            non_blocking=like.is_cuda,
        )
        for key, value in batch.items()
    }


def sweep(
    model: nn.Module,
    rows: Rows,
    positions: Sequence[int] | None = None,
    max_rows: int | None = None,
    progress: str | None = None,
) -> Iterator[tuple[Tensor, Batch]]:
    """Yield positions and their inputs on the model's device, in batches of similar length, longest first."""
    parameter = next(model.parameters())
    budget = _BATCH_TOKENS.get(parameter.device.type, _ACCELERATOR_BATCH_TOKENS)
    wanted = np.arange(len(rows)) if positions is None else np.asarray(positions, dtype=int)
    order = wanted[np.argsort(-rows.lengths[wanted], kind="stable")]
    quiet = not (progress and len(order))
    with evaluating(model), tqdm(total=len(order), desc=progress, disable=quiet, unit="row", leave=False) as bar:
        start = 0
        while start < len(order):
            longest = rows.lengths[order[start]]
            size = max(1, budget // longest) if longest else _ROWS_WITHOUT_LENGTH
            chosen = order[start : start + min(size, max_rows or size)].tolist()
            yield torch.tensor(chosen), on_device(rows.batch(chosen), parameter)
            start += len(chosen)
            bar.update(len(chosen))


@torch.no_grad()
def for_each_row(
    model: nn.Module, rows: Rows, results_of: Callable[[Batch], Iterable[Any]], progress: str | None = None
) -> list[Any]:
    """One result a row, in the rows' order. `results_of` runs the model on a batch."""
    results: list[Any] = [None] * len(rows)
    for positions, batch in sweep(model, rows, progress=progress):
        for position, result in zip(positions.tolist(), results_of(batch), strict=True):
            results[position] = result
    return results
