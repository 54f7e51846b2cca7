"""Learning without forgetting, for models that predict something at every token."""

import torch
from torch import Tensor

LIKELIEST = 64
# Against `distill_weight`, whose default suits a classifier's features.
DISTILL_SCALE = 1 / 3
# How far below its sum a merged tag goes. Label smoothing could not bear infinity.
_EXCLUDED = 20.0


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """What is kept of a distribution over a vocabulary: its likeliest tokens' log-probabilities, and their ids."""
    values, ids = logits.float().topk(min(LIKELIEST, logits.shape[-1]), sorted=False)
    return values - logits.float().logsumexp(-1, keepdim=True), ids.int()


def divergence(logits: Tensor, previous: Tensor, ids: Tensor) -> Tensor:
    """KL(previous ‖ present) at each position, over the likeliest tokens and all others taken as one."""
    present = logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids.long())
    previous_rest, present_rest = ((1 - values.exp().sum(-1)).clamp(min=1e-6) for values in (previous, present))
    return (previous.exp() * (previous - present)).sum(-1) + previous_rest * (previous_rest / present_rest).log()


def merged(logits: Tensor, into: int, others: Tensor) -> Tensor:
    """Logits in which the tag `into` also has the probability of the `others`, which broadcast against them.

    Rows that were tagged for some entity types say "O" of all other types too. A cross-entropy over these logits asks
    for no more than the rows do say.
    """
    logits = logits.float()
    is_own = torch.arange(logits.shape[-1], device=logits.device) == into
    total = logits.masked_fill(~(others | is_own), -torch.inf).logsumexp(-1, keepdim=True)
    return torch.where(is_own, total, logits.where(~others, total.detach() - _EXCLUDED))
