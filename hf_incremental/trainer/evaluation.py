"""`Trainer`'s `evaluate` and `predict`, in batches of similar length and with the rows' order kept."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from hf_incremental.backend.fast_path import FastPath
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.data.inference import similar_lengths
from hf_incremental.data.padding import IGNORED
from hf_incremental.tasks import RowTask, task_type
from hf_incremental.trainer.loaders import Positions
from hf_incremental.trainer.tuning import replaced

# So many rows are sorted together, and are one batch to `Trainer`.
SORTED_ROWS = 4096


class Evaluating:
    """The part of `IncrementalTrainerMixin` that speeds up its evaluation loop."""

    accelerator: Any
    args: Any
    model: Any
    prediction_step: Any
    compute_loss_func: Any

    def _is_stock(self, method: str) -> bool:
        return getattr(type(self), method) is getattr(Trainer, method)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        step, rows = self.prediction_step, getattr(dataloader, "dataset", None)
        if not self.args.torch_compile:
            step = partial(_within, FastPath(self.model, training=False), step)
        size, device = self.args.per_device_eval_batch_size, self.args.device
        if isinstance(rows, Positions) and self._may_sort(rows):
            # The user's size bounds the memory, which on a CPU matters only to one who has lowered it.
            most = None if device.type == "cpu" and size >= TrainingArguments.per_device_eval_batch_size else size
            parts = partial(similar_lengths, device=device, max_rows=most)
            step = partial(_in_parts, step, dataloader.collate_fn, rows.lengths, parts)
            # Of equal size, since Accelerate fills the processes' last batches with repeated rows.
            own = len(rows) / self.args.world_size
            size = math.ceil(own / math.ceil(own / SORTED_ROWS))
            dataloader = self.accelerator.prepare(DataLoader(rows, size))
        with replaced(self, prediction_step=step), replaced(self.args, per_device_eval_batch_size=size):
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]

    def _may_sort(self, rows: Positions) -> bool:
        """Not where the user's code or workers would see the batches, or the outputs have a value for each token."""
        args, config = self.args, self.model.config
        own_steps = self.compute_loss_func or not (self._is_stock("compute_loss") and self._is_stock("prediction_step"))
        watched = args.include_for_metrics or args.batch_eval_metrics or not args.eval_do_concat_batches
        per_token = config.output_hidden_states or config.output_attentions or config.is_encoder_decoder
        # Each pass of a sharded model needs all processes, and they would make different numbers of passes.
        fits = isinstance(task_type(self.model), RowTask) and bool(rows.lengths.all()) and not is_sharded(self.model)
        return fits and not (own_steps or watched or per_token or args.dataloader_num_workers)


def _within(shortcuts: FastPath, step: Any, *args: Any, **kwargs: Any) -> Any:
    with shortcuts():
        return step(*args, **kwargs)


def _in_parts(
    step: Any,
    collate: Any,
    lengths: np.ndarray,
    batches_of: Any,
    model: Any,
    positions: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    wanted = positions.cpu().numpy()
    parts = list(batches_of(lengths[wanted]))
    losses, counts, outputs = [], [], []
    for part in parts:
        batch = collate(wanted[part].tolist())
        # A loss leaves out the labels that the model lacks, and is NaN if there are no others.
        count = int((batch["labels"].reshape(len(part), -1) != IGNORED).any(1).sum()) if "labels" in batch else 0
        loss, *others = step(model, batch, *args, **kwargs)
        outputs.append(others)
        if count and loss is not None:
            losses.append(loss * count)
            counts.append(count)
    order = torch.cat(list(map(torch.from_numpy, parts))).argsort()
    joined = tree_map(lambda *found: None if found[0] is None else torch.cat(found)[order], *outputs)
    return sum(losses) / sum(counts) if losses else loss, *joined
