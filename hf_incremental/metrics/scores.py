"""A classifier's answers on rows."""

from typing import Any

import torch
from torch import Tensor

from hf_incremental.rows import Rows, sweep


@torch.no_grad()
def best_labels(model: Any, rows: Rows, progress: str | None = None) -> tuple[Tensor, Tensor]:
    """Each row's most probable label id, and its probability."""
    ids, scores = torch.empty(len(rows), dtype=torch.long), torch.empty(len(rows))
    for positions, batch in sweep(model, rows, progress=progress):
        best = model(**batch)["logits"].float().softmax(1).max(1)
        ids[positions], scores[positions] = best.indices.cpu(), best.values.cpu()
    return ids, scores
