"""Each trainable parameter's squared gradient, row by row, summed over rows."""

from collections.abc import Generator, Sequence
from contextlib import closing

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data import Batch, Batchable, evaluating, inference_batches
from hf_incremental.strategies.fisher.hooks import NotBatchableError, PerSampleHooks, Sums, Verdicts
from hf_incremental.strategies.fisher.padding_effect import Losses, batchable_groups

__all__ = ["Losses", "squared_gradients"]

# So many rows of the first batch confirm that no row's gradient reaches another's.
_CHECKED_ROWS = 3


@torch.inference_mode(False)
@torch.enable_grad()
def squared_gradients(
    model: nn.Module,
    rows: Batchable,
    losses: Losses,
    positions: Sequence[int],
    batch_size: int,
    progress: str | None = None,
) -> dict[str, Tensor]:
    """The float32 sum over `positions` of each row's squared gradient, by parameter name, with dropout off.

    This takes one backward pass a batch. A model that uses a weight in a way that has no rule takes one a row.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    sums: Sums = {
        parameter: parameter.new_zeros(parameter.shape, dtype=torch.float32) for parameter in parameters.values()
    }
    if len(positions) and sums:
        with evaluating(model), fast_inference(model), torch.compiler.set_stance("force_eager"):
            if not _add_batched(model, rows, losses, positions, sums, batch_size, progress):
                _add_row_by_row(model, rows, losses, positions, sums, progress)
    return {name: sums[parameter] for name, parameter in parameters.items()}


def _add_batched(
    model: nn.Module,
    rows: Batchable,
    losses: Losses,
    positions: Sequence[int],
    sums: Sums,
    batch_size: int,
    progress: str | None,
) -> bool:
    """False, with `sums` back at zero, if the model turns out not to allow it."""
    first, *others = batchable_groups(model, rows, losses, positions) if batch_size > 1 else [list(positions)]
    # Older torch would reuse the weights that autocast has just cast without a gradient.
    torch.clear_autocast_cache()
    # The first batch takes a second backward pass, to check the hooks, so it is kept small.
    groups = [first[:_CHECKED_ROWS], first[_CHECKED_ROWS:], *others]
    verdicts: Verdicts = {}
    try:
        with closing(_batches(model, rows, groups, batch_size, progress)) as batches:
            for chosen, batch in batches:
                while not _add_batch(losses, chosen, batch, PerSampleHooks(sums, verdicts, batch, len(chosen))):
                    pass
    except NotBatchableError:
        for total in sums.values():
            total.zero_()
        return False
    return True


def _add_batch(losses: Losses, chosen: Tensor, batch: Batch, hooks: PerSampleHooks) -> bool:
    """False if a hook proved to be in the wrong place, which the next try leaves out."""
    try:
        with hooks:
            # A copy, since `losses` may take the labels out and the batch may be needed again.
            found = losses(chosen, dict(batch))
        if confirmed := hooks.confirmed(found):
            hooks.add_squares(found)
        return confirmed
    finally:
        hooks.release()


def _add_row_by_row(
    model: nn.Module, rows: Batchable, losses: Losses, positions: Sequence[int], sums: Sums, progress: str | None
) -> None:
    with closing(_batches(model, rows, [list(positions)], 1, progress)) as batches:
        for chosen, batch in batches:
            _add_row(losses(chosen, batch).sum(), sums)


def _add_row(loss: Tensor, sums: Sums) -> None:
    gradients = torch.autograd.grad(loss, list(sums), allow_unused=True) if loss.requires_grad else ()
    for total, gradient in zip(sums.values(), gradients, strict=False):
        if gradient is not None:
            dense = gradient.to_dense()
            total.addcmul_(dense, dense)


def _batches(
    model: nn.Module, rows: Batchable, groups: list[list[int]], batch_size: int, progress: str | None
) -> Generator[tuple[Tensor, Batch]]:
    with tqdm(total=sum(map(len, groups)), desc=progress, disable=not progress, unit="row", leave=False) as bar:
        for group in filter(None, groups):
            for chosen, batch in inference_batches(model, rows, group, batch_size):
                yield chosen, batch
                bar.update(len(chosen))
