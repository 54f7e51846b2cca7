"""Run a model over rows. Features, scores and Fisher values all come through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_incremental.backend.distributed import gathered, own_share
from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data.inputs import Batchable
from hf_incremental.data.padding import Batch

# On a CPU, larger batches only add padding and leave the cache.
_BATCH_TOKENS = {"cpu": 1024}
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


def inference_batches(
    model: nn.Module,
    rows: Batchable,
    positions: Sequence[int] | None = None,
    max_rows: int | None = None,
    progress: str | None = None,
    shared: bool = False,
) -> Iterator[tuple[Tensor, Batch]]:
    """Yield positions and their inputs on the model's device, in batches of similar length, longest first.

    In a `distributed_context`, the processes take turns at `shared` batches.
    """
    parameter = next(model.parameters())
    wanted = np.arange(len(rows)) if positions is None else np.asarray(positions, dtype=int)
    batches = (wanted[part] for part in similar_lengths(rows.lengths[wanted], parameter.device, max_rows))
    own = list(own_share(batches) if shared else batches)
    total, quiet = sum(map(len, own)), not (progress and own)
    with evaluating(model), tqdm(total=total, desc=progress, disable=quiet, unit="row", leave=False) as bar:
        for chosen in own:
            yield torch.tensor(chosen), on_device(rows.batch(chosen.tolist()), parameter)
            bar.update(len(chosen))


def similar_lengths(lengths: np.ndarray, device: torch.device, max_rows: int | None = None) -> Iterator[np.ndarray]:
    """Batches of positions in `lengths`, longest first. None takes more memory than `max_rows` of the longest rows,
    and 1 means a row at a time."""
    order, tokens = np.argsort(-lengths, kind="stable"), _BATCH_TOKENS.get(device.type, _ACCELERATOR_BATCH_TOKENS)
    tokens = min(tokens, max_rows * lengths.max(initial=0)) if max_rows else tokens
    while len(order):
        longest = lengths[order[0]]
        size = max(1, tokens // longest) if longest else min(_ROWS_WITHOUT_LENGTH, max_rows or _ROWS_WITHOUT_LENGTH)
        chosen, order = np.split(order, [1 if max_rows == 1 else size])
        yield chosen


@torch.no_grad()
def for_each_row(
    model: nn.Module, rows: Batchable, results_of: Callable[[Batch], Iterable[Any]], progress: str | None = None
) -> list[Any]:
    """One result a row, in the rows' order. `results_of` runs the model on a batch."""
    results: dict[int, Any] = {}
    with fast_inference(model):
        for positions, batch in inference_batches(model, rows, progress=progress, shared=True):
            results.update(zip(positions.tolist(), results_of(batch), strict=True))
    results = {position: result for share in gathered(results) for position, result in share.items()}
    return [results[position] for position in range(len(rows))]
