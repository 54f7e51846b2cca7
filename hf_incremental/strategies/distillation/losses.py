"""How far a classifier or a regression has departed from the previous model, on the task's own examples."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from hf_incremental.strategies.alignment.statistics import LabelStatistics

# As Learning without Forgetting was published.
TEMPERATURE = 2.0
# Keeps the whitening in `feature_metric` mild.
METRIC_SHRINKAGE = 3.0
Divergence = Callable[[Tensor, Tensor], Tensor]
"""From the present and the previous logits."""


def feature_metric(statistics: LabelStatistics) -> Tensor:
    """P, for which ‖P(z − z_previous)‖² is a share of the features' total variance.

    It whitens mildly. The few directions that a task needs stay cheap to move, and collapsing all the others, which
    later labels will need, is dear.
    """
    metric, total = statistics.whitening(METRIC_SHRINKAGE), statistics.within() + statistics.between()
    return metric / (metric * (total @ metric)).sum().sqrt()


def softmax_divergence(logits: Tensor, previous: Tensor) -> Tensor:
    """LwF as published (eq. 2): the softened probabilities stay those of the previous model."""
    student, teacher = ((values / TEMPERATURE).log_softmax(1) for values in (logits, previous))
    return TEMPERATURE**2 * functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def sigmoid_divergence(logits: Tensor, previous: Tensor) -> Tensor:
    """The same for each label against its absence, as a mean over the labels."""
    return softmax_divergence(*(functional.pad(values.reshape(-1, 1), (0, 1)) for values in (logits, previous)))
