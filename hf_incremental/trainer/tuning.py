"""Changes to how a model or a trainer runs that last for one task."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from hf_incremental.data import Batchable, inference_batches
from hf_incremental.data.sampling import shuffled

_CALIBRATION_ROWS = 256


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes for a while."""
    own = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(own)


@contextmanager
def steady_batch_norms(model: Any) -> Iterator[None]:
    """Running statistics are no weights, so no shut-off would hold them, and a task's few labels would skew them."""

    def steady(layer: nn.Module, _: Any) -> None:
        # Before each pass, since `Trainer` puts the whole model in training mode at each step.
        layer.training = False

    with ExitStack() as hooks:
        for layer in _batch_norms(model):
            hooks.enter_context(layer.register_forward_pre_hook(steady))
        yield


@torch.no_grad()
def calibrate_batch_norms(model: Any, rows: Batchable) -> None:
    """Give the batch norms that have never seen data the statistics of these rows, before they are held steady."""
    layers = [layer for layer in _batch_norms(model) if not layer.running_mean.any()]
    sample = shuffled(len(rows))[:_CALIBRATION_ROWS]
    for positions, batch in inference_batches(model, rows, sample if layers else []):
        with ExitStack() as undo:
            for layer in layers if len(positions) > 1 else ():
                undo.enter_context(replaced(layer, training=True, momentum=None))
            model(**batch)


def _batch_norms(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """A realigned head reads faint directions of its input, which the noise of dropout would drown."""
    rates = {module: module.p for module in model.modules() if isinstance(module, nn.Dropout)}
    for module in rates:
        module.p = 0.0
    try:
        yield
    finally:
        for module, rate in rates.items():
            module.p = rate
