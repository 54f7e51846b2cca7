"""`Trainer`'s `evaluate` and `predict`, in batches of similar length and with the examples' order kept."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import concatenate, recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from hf_incremental.backend.fast_path import FastPath
from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.data import Batch
from hf_incremental.data.inference import similar_lengths
from hf_incremental.data.padding import IGNORED
from hf_incremental.tasks import task_type
from hf_incremental.trainer.loaders import Positions
from hf_incremental.trainer.part import TrainerPart

# So many examples are sorted together, and are one batch to `Trainer`.
SORTED_ROWS = 4096
Prediction = tuple[Tensor | None, Any, Any]


@dataclass
class _Sorting:
    lengths: np.ndarray
    collate: Callable[[list[int]], Batch]


class Evaluating(TrainerPart):
    """The part of `IncrementalTrainerMixin` that speeds up its evaluation loop."""

    _sorting: _Sorting | None = None
    _evaluation_path: Callable[[], AbstractContextManager[None]] = nullcontext

    def evaluation_loop(self, dataloader: DataLoader[Any], *args: Any, **kwargs: Any) -> EvalLoopOutput:
        rows, sorting = getattr(dataloader, "dataset", None), None
        if isinstance(rows, Positions) and self._may_sort(rows):
            # Of equal size, since Accelerate fills the processes' last batches with repeated examples.
            own, sorting = len(rows) / self.args.world_size, _Sorting(rows.lengths, dataloader.collate_fn)
            dataloader = self.accelerator.prepare(DataLoader(rows, math.ceil(own / math.ceil(own / SORTED_ROWS))))
        path = nullcontext if self.args.torch_compile else FastPath(self.model, training=False)
        with replaced(self, _sorting=sorting, _evaluation_path=path):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Prediction:
        with self._evaluation_path():
            if self._sorting is None:
                return super().prediction_step(model, inputs, *args, **kwargs)
            wanted, total, count, outputs = inputs.cpu().numpy(), torch.zeros(()), 0, []
            parts = list(similar_lengths(self._sorting.lengths[wanted], self.model, self.args.eval_batch_size))
            for part in parts:
                batch = self._sorting.collate(wanted[part].tolist())
                # A loss leaves out the labels that the model lacks, and is NaN if there are no others.
                own = int((batch["labels"].reshape(len(part), -1) != IGNORED).any(1).sum()) if "labels" in batch else 0
                loss, *others = super().prediction_step(model, batch, *args, **kwargs)
                outputs.append(others)
                total, count = (total + loss * own, count + own) if own and loss is not None else (total, count)
        order = torch.from_numpy(np.concatenate(parts)).argsort()
        logits, labels = (
            None if found[0] is None else recursively_apply(lambda values: values[order], concatenate(found))
            for found in zip(*outputs, strict=True)
        )
        return total / count if count else loss, logits, labels

    def _may_sort(self, rows: Positions) -> bool:
        """Not where the user's code or workers would see the batches, or the outputs have a value for each token."""
        args, config = self.args, self.model.config
        own_steps = self.compute_loss_func or self._overrides("compute_loss") or self._overrides("prediction_step")
        watched = args.include_for_metrics or args.batch_eval_metrics or not args.eval_do_concat_batches
        per_token = config.output_hidden_states or config.output_attentions or config.is_encoder_decoder
        # Each pass of a sharded model needs all processes, and they would make different numbers of passes.
        fits = rows.lengths.all() and not (task_type(self.model).targets_follow_tokens or is_sharded(self.model))
        return bool(fits) and not (own_steps or watched or per_token or args.dataloader_num_workers)
