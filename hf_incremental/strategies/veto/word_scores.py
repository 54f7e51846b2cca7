"""How much more frequent each word is in a task's rows than in a guess at old rows that are gone."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_SCORE = 6
# The prior is fitted on the new rows' words and those of at least this share.
FITTED_SHARE = 3e-5
RIDGE = 0.03


@torch.enable_grad()
def word_scores(counts: Tensor, old: Tensor, vectors: Tensor) -> Tensor:
    """For each token, the log of how much more frequent it is by `counts` than its share in `old`.

    A logistic regression on the tokens' `vectors` gives the prior, so that words like those seen score high too.
    """
    fitted, total = (counts > 0) | (old > FITTED_SHARE), counts.sum().clamp(min=1)
    inputs, ours, theirs = vectors[fitted], counts[fitted] / total, old[fitted] / old[fitted].sum()
    weight, bias = torch.zeros(vectors.shape[1], requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=15)

    def step() -> Tensor:
        optimizer.zero_grad()
        odds = inputs @ weight + bias
        loss = ours @ functional.softplus(-odds) + theirs @ functional.softplus(odds)
        loss = loss + RIDGE * weight.square().sum() / total
        loss.backward()
        return loss.detach()

    optimizer.step(step)
    prior = vectors @ weight.detach() + bias.detach()
    return ((counts + 1) / (old * total + (-prior).exp())).log().clamp(-MAX_SCORE, MAX_SCORE)
