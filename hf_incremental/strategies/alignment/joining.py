"""One output in place of two, with all others as they are."""

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.strategies.alignment.statistics import LabelStatistics

OWN_DRAWS, OTHER_DRAWS = 2048, 16384
STEPS = 100
RIDGE = 1e-4


def joined_output(
    statistics: LabelStatistics, weight: Tensor, bias: Tensor, pair: list[int], has_bias: bool
) -> tuple[Tensor, Tensor]:
    """The output whose probability is closest to the sum of the `pair`'s, on features drawn from the statistics.

    That sum is not linear in the features, but it only has to be matched where another label could win.
    """
    generator, labels = torch.Generator().manual_seed(0), statistics.counts.nonzero()[:, 0].tolist()
    counts = {label: OWN_DRAWS if label in pair else max(1, OTHER_DRAWS // len(labels)) for label in labels}
    features = statistics.drawn(counts, generator)
    logits, is_pair = (
        functional.linear(features, weight, bias),
        torch.isin(torch.arange(len(weight)), torch.tensor(pair)),
    )
    rivals = logits[:, ~is_pair].logsumexp(1)
    wanted = (logits[:, is_pair].logsumexp(1) - rivals).sigmoid()
    # Each label counts the same, however many of its features were drawn.
    shares = torch.cat([torch.full((count,), 1 / count) for count in counts.values()])
    centre, whiten = statistics.centre() * has_bias, statistics.whitening()
    inputs, start = (features - centre) @ whiten, logits[:, is_pair].mean(1) - rivals
    change, offset = torch.zeros(len(whiten), requires_grad=True), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([change, offset], max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        odds = start + inputs @ change + offset * has_bias
        total = functional.binary_cross_entropy_with_logits(odds, wanted, shares, reduction="sum")
        total = total + RIDGE * change.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    step = whiten @ change.detach()
    return weight[pair].mean(0) + step, bias[pair].mean() + offset.detach() - step @ centre
