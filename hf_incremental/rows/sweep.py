"""Run a model over rows. Features, scores and Fisher values all come through here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
            batch = {
                key: value.to(parameter.device, parameter.dtype if value.is_floating_point() else None)
                for key, value in rows.batch(chosen).items()
            }
            yield torch.tensor(chosen), batch
            start += len(chosen)
            bar.update(len(chosen))
