"""Data loaders over `Rows`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler
from transformers.trainer_utils import seed_worker

from hf_incremental.rows import DatasetRows, JoinedRows

POSITIONS = "incremental_positions"


@dataclass
class _Positions(Dataset[int]):
    """Rows are fetched a batch at a time, so an item is only its position."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> int:
        return position


def _collate(
    rows: DatasetRows | JoinedRows, labels: Tensor | None, training: bool, positions: Sequence[int]
) -> dict[str, Any]:
    batch: dict[str, Any] = rows.batch(positions) | rows.extras(positions)
    if labels is not None:
        batch["labels"] = labels[list(positions)]
    if training:
        batch[POSITIONS] = list(positions)
    return batch


def loader(
    rows: DatasetRows | JoinedRows, labels: Tensor | None, args: Any, batch_size: int, order: Any = None
) -> DataLoader[int]:
    """For training if a sampler gives the `order`, and otherwise for evaluation."""
    training = isinstance(order, Sampler)
    return DataLoader(
        _Positions(len(order) if training else len(rows)),
        batch_size=batch_size,
        sampler=order,
        collate_fn=partial(_collate, rows, labels, training),
        drop_last=training and args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and torch.accelerator.is_available(),
        persistent_workers=training and args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
    )
