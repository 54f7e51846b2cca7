"""The loss of an example that has a label at many positions."""

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data.padding import IGNORED

# On a CPU, so many logits at a time stay in the cache.
_CPU_LOGITS = 2**20


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each example's mean cross-entropy over its labelled positions, or 0 if it has none."""
    size = max(1, _CPU_LOGITS // logits.shape[-1] if logits.is_cpu else labels.numel())
    parts = zip(logits.flatten(0, 1).split(size), labels.flatten().split(size), strict=True)
    losses = torch.cat([functional.cross_entropy(scores.float(), ids, reduction="none") for scores, ids in parts])
    return losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
