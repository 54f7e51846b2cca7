"""The diagonal Fisher information: each weight's squared gradient, example by example (eq. 5)."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.protect.layer_rules import RULES
from hf_incremental.rows import Batch, DatasetRows, Rows, sweep
from hf_incremental.rows.labels import label_ids, model_labels, single_labels

Sums = dict[nn.Parameter, Tensor]
_PROBE_ROWS = 3


def compute_fisher(
    model: Any,
    dataset: Any,
    processing_class: Any = None,
    data_collator: Callable[[list[Any]], Any] | None = None,
    batch_size: int = 16,
) -> dict[str, Tensor]:
    """The mean over a classifier's rows of each trainable parameter's squared gradient, by parameter name.

    The result does not depend on `batch_size`, which only bounds the memory used.
    """
    rows = DatasetRows(dataset, model, processing_class, data_collator)
    labels = label_ids(model, single_labels(rows, model_labels(model)))
    return fisher_of(model, rows, labels, range(len(rows)), batch_size)


@torch.enable_grad()
def fisher_of(
    model: nn.Module, rows: Rows, labels: Tensor, positions: Sequence[int], batch_size: int, progress: str | None = None
) -> dict[str, Tensor]:
    """Layers with a rule take one backward pass a batch. Any other parameter takes one a row."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    sums = _zeros(list(parameters.values()))
    batched = _verified(model, rows, labels, positions, list(sums))
    _add_batched(model, rows, labels, positions, {key: sums[key] for key in batched}, batch_size, progress)
    _add_row_by_row(model, rows, labels, positions, {key: sums[key] for key in sums if key not in batched}, progress)
    return {name: sums[parameter].div_(len(positions)) for name, parameter in parameters.items()}


def _verified(
    model: nn.Module, rows: Rows, labels: Tensor, positions: Sequence[int], parameters: list[nn.Parameter]
) -> set[nn.Parameter]:
    """The parameters whose rules give the true values on a few rows.

    A rule fails where a model ties a weight, reads it outside its layer or folds rows together, and only running the
    model shows that.
    """
    by_length = np.array(positions)[np.argsort(rows.lengths[list(positions)], kind="stable")]
    probe = by_length[np.linspace(0, (len(by_length) - 1) // 2, _PROBE_ROWS, dtype=int)].tolist()
    # A row that the model is sure of has next to no gradient, so the probe gives each the next label.
    labels = (labels + 1) % len(model_labels(model))
    fast, slow = _zeros(parameters), _zeros(parameters)
    _add_batched(model, rows, labels, probe, fast, _PROBE_ROWS)
    _add_row_by_row(model, rows, labels, probe, slow)
    rounded = parameters[0].dtype.itemsize < 4 or torch.is_autocast_enabled(parameters[0].device.type)
    tolerance, floor = (0.2, 1e-4) if rounded else (1e-3, 1e-9)
    # Gradients that are zero in theory, such as that of an attention key's bias, are rounding noise on both sides.
    noise = floor * sum(float(total.sum()) for total in slow.values())
    return {key for key in parameters if fast[key].sub_(slow[key]).abs_().sum() <= tolerance * slow[key].sum() + noise}


def _add_batched(
    model: nn.Module,
    rows: Rows,
    labels: Tensor,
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
            loss = _summed_loss(model, batch, labels[chosen])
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
    model: nn.Module, rows: Rows, labels: Tensor, positions: Sequence[int], sums: Sums, progress: str | None = None
) -> None:
    for chosen, batch in sweep(model, rows, positions if sums else [], 1, progress):
        gradients = torch.autograd.grad(_summed_loss(model, batch, labels[chosen]), list(sums), allow_unused=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            if gradient is not None:
                total.addcmul_(gradient.float(), gradient.float())


def _summed_loss(model: nn.Module, batch: Batch, labels: Tensor) -> Tensor:
    logits = model(**batch)["logits"]
    return functional.cross_entropy(logits.float(), labels.to(logits.device), reduction="sum")


def _zeros(parameters: list[nn.Parameter]) -> Sums:
    return {parameter: torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters}
