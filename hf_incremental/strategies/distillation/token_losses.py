"""Learning without forgetting, for models that predict something at every token."""

import torch
from torch import Tensor

# Against `distill_weight`, whose default suits a classifier's features.
DISTILL_SCALE = 1 / 3
# How far below its sum a merged tag goes. Label smoothing could not bear infinity.
_EXCLUDED = 20.0


def merged(logits: Tensor, into: int, others: Tensor) -> Tensor:
    """Logits in which the tag `into` also has the probability of the `others`, which broadcast against them.

    Rows that were tagged for some entity types say "O" of all other types too. A cross-entropy over these logits asks
    for no more than the rows do say.
    """
    logits = logits.float()
    is_own = torch.arange(logits.shape[-1], device=logits.device) == into
    total = logits.masked_fill(~(others | is_own), -torch.inf).logsumexp(-1, keepdim=True)
    return torch.where(is_own, total, logits.where(~others, total.detach() - _EXCLUDED))
