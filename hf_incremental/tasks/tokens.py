"""The loss of a row that has a label at many positions."""

from torch import Tensor
from torch.nn import functional

from hf_incremental.rows.padding import IGNORED


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's mean cross-entropy over its labelled positions, or 0 if it has none."""
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
