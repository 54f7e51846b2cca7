"""Each trainable parameter's squared gradient, row by row, summed over rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from hf_incremental.protect.layer_rules import RULES
from hf_incremental.rows import Batch, Rows, sweep

Losses = Callable[[Tensor, Batch], Tensor]
"""Runs the model on a batch, given with its rows' positions, and returns one loss for each row."""
Sums = dict[nn.Parameter, Tensor]
_PROBE_ROWS = 3


@torch.enable_grad()
def squared_gradients(
    model: nn.Module, rows: Rows, losses: Losses, positions: Sequence[int], batch_size: int, progress: str | None = None
) -> dict[str, Tensor]:
    """The float32 sum over `positions` of each row's squared gradient, by parameter name."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    sums = _zeros(list(parameters.values()))
    if len(positions) and sums:
        batched = _verified(model, rows, losses, positions, list(sums))
        _add_batched(model, rows, losses, positions, {key: sums[key] for key in batched}, batch_size, progress)
        _add_row_by_row(
            model, rows, losses, positions, {key: sums[key] for key in sums if key not in batched}, progress
        )
    return {name: sums[parameter] for name, parameter in parameters.items()}


def _verified(
    model: nn.Module, rows: Rows, losses: Losses, positions: Sequence[int], parameters: list[nn.Parameter]
) -> set[nn.Parameter]:
    """The parameters whose rules give the true values on a few rows.

    A rule fails where a model ties a weight, reads it outside its layer or folds rows together, and only running the
    model shows that.
    """
    by_length = np.array(positions)[np.argsort(rows.lengths[list(positions)], kind="stable")]
    probe = by_length[np.linspace(0, (len(by_length) - 1) // 2, _PROBE_ROWS, dtype=int)].tolist()
    fast, slow = _zeros(parameters), _zeros(parameters)
    _add_batched(model, rows, losses, probe, fast, _PROBE_ROWS)
    _add_row_by_row(model, rows, losses, probe, slow)
    rounded = parameters[0].dtype.itemsize < 4 or torch.is_autocast_enabled(parameters[0].device.type)
    tolerance, floor = (0.2, 1e-4) if rounded else (1e-3, 1e-9)
    # Gradients that are zero in theory, such as that of an attention key's bias, are rounding noise on both sides.
    noise = floor * sum(float(total.sum()) for total in slow.values())
    return {key for key in parameters if fast[key].sub_(slow[key]).abs_().sum() <= tolerance * slow[key].sum() + noise}


def _add_batched(
    model: nn.Module,
    rows: Rows,
    losses: Losses,
    positions: Sequence[int],
    sums: Sums,
    batch_size: int,
    progress: str | None = None,
) -> None:
    layers = [
        module
        for module in model.modules()
        if type(module) in RULES and any(parameter in sums for parameter in module.parameters())
    ]
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not inputs:
            return output
        source = inputs[0].detach()
        if isinstance(layer, nn.Embedding) and source.ndim == 2 and len(source) == 1:
            # Position ids are shared by the batch, which would sum the rows' gradients before they are squared.
            source, output = source.expand(len(chosen), -1), output.repeat(len(chosen), 1, 1)
        if len(source) == len(chosen):
            calls.append((layer, source, output))
        return output

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        for chosen, batch in sweep(model, rows, positions if layers else [], batch_size, progress):
            loss = losses(chosen, batch).sum()
            # Asking only for the outputs' gradients spares autograd the weights' own.
            outputs = [output for *_, output in calls]
            gradients = torch.autograd.grad(loss, outputs, allow_unused=True) if calls else ()
            by_layer = defaultdict(list)
            for (layer, source, _), gradient in zip(calls, gradients, strict=True):
                if gradient is not None:
                    by_layer[layer].append((source, gradient))
            calls.clear()
            with torch.no_grad(), torch.autocast(loss.device.type, enabled=False):
                for layer, uses in by_layer.items():
                    RULES[type(layer)](layer, uses, sums)


def _add_row_by_row(
    model: nn.Module, rows: Rows, losses: Losses, positions: Sequence[int], sums: Sums, progress: str | None = None
) -> None:
    for chosen, batch in sweep(model, rows, positions if sums else [], 1, progress):
        gradients = torch.autograd.grad(losses(chosen, batch).sum(), list(sums), allow_unused=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            if gradient is not None:
                total.addcmul_(gradient.float(), gradient.float())


def _zeros(parameters: list[nn.Parameter]) -> Sums:
    return {parameter: torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters}
