"""Running statistics are no weights, so no shut-off would hold them, and a task's few labels would skew them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from hf_incremental.backend.overrides import replaced
from hf_incremental.data import inference_batches
from hf_incremental.data.sampling import shuffled
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext

# Norms that have never seen data take their running statistics from so many of the task's examples.
CALIBRATION_ROWS = 256
_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


class FrozenBatchNorm(Strategy):
    """A model that has nothing to forget trains its norms as usual, unless its head is to be `aligned`."""

    def __init__(self, aligned: bool = False) -> None:
        self._aligned = aligned

    def _layers(self, context: TaskContext) -> list[_NORMS]:
        modules = context.model.modules() if context.has_old or self._aligned else ()
        return [layer for layer in modules if isinstance(layer, _NORMS) and layer.track_running_stats]

    @torch.no_grad()
    def before_task(self, context: TaskContext) -> None:
        """Give the norms that have never seen data the statistics of this task."""
        layers = [one for one in self._layers(context) if one.running_mean is not None and not one.running_mean.any()]
        sample = shuffled(len(context.new))[:CALIBRATION_ROWS] if layers and not context.has_old else []
        size = max(2, context.args.train_batch_size * context.args.world_size)
        for positions, batch in inference_batches(context.model, context.new.inputs, sample, size):
            with ExitStack() as undo:
                for layer in layers if len(positions) > 1 else ():
                    undo.enter_context(replaced(layer, training=True, momentum=None))
                context.model(**batch)

    @contextmanager
    def while_training(self, context: TaskContext) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._layers(context):
                # Before each pass, since `Trainer` puts the whole model in training mode at each step.
                hooks.enter_context(layer.register_forward_pre_hook(lambda one, _: setattr(one, "training", False)))
            yield
