"""How much more frequent each word is in a task's rows than in a guess at old rows that are gone."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.rows import evaluating

# Zipf's law, and the shares of single characters, which vocabularies do not list by frequency.
RANK_OFFSET = 3
CHARACTER_SHARE = 0.001
CHARACTER_SHARES = {".": 0.05, ",": 0.04, "a": 0.02, "i": 0.01, "'": 0.01}
LEAST_SHARE = 1e-8
MAX_LEANING = 4
MAX_SCORE = 6
# The prior is fitted on the new rows' words and those of at least this share.
FITTED_SHARE = 3e-5
RIDGE = 0.03
PROBES, PROBE_TOKENS = 128, 4


def word_shares(tokenizer: Any, size: int) -> Tensor:
    """Each token's share of ordinary text, from its rank: vocabularies list frequent words first."""
    decoded = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))], skip_special_tokens=True)
    pieces = [piece.strip().removeprefix("##") for piece in decoded]
    words = [token for token, piece in enumerate(pieces) if len(piece) > 1 and piece.isalnum()]
    shares = torch.zeros(size)
    shares[words] = functional.normalize(1 / (torch.arange(len(words)) + RANK_OFFSET), p=1, dim=0)
    for token, piece in enumerate(pieces):
        if len(piece) == 1 and piece.isascii() and piece.isprintable():
            shares[token] = CHARACTER_SHARES.get(decoded[token].strip().lower(), CHARACTER_SHARE)
    return functional.normalize(shares, p=1, dim=0)


def word_vectors(model: Any, shares: Tensor) -> Tensor:
    weight = model.get_input_embeddings().weight.detach().cpu()
    return functional.normalize(weight - weight[shares > LEAST_SHARE].mean(0), dim=1)


@torch.enable_grad()
def old_shares(model: Any, tokenizer: Any, labels: Tensor, seed: int) -> Tensor:
    """A guess at the old rows' words: ordinary text, with more of the words that raise the logit of one of `labels`.

    How far a word leans toward a label is taken to first order, and in standard deviations over the vocabulary.
    """
    table = model.get_input_embeddings()
    shares, generator = word_shares(tokenizer, len(table.weight)), torch.Generator().manual_seed(seed)
    probes = torch.tensor(tokenizer("")["input_ids"]).repeat(PROBES, 1)
    words = shares.sqrt().multinomial(PROBES * PROBE_TOKENS, True, generator=generator).view(PROBES, -1)
    seen: list[Tensor] = []
    with evaluating(model), table.register_forward_hook(lambda _, inputs, output: seen.append(output)):
        logits = model(input_ids=torch.cat([probes[:, :1], words, probes[:, 1:]], 1).to(model.device))["logits"].float()
    directions = []
    for lead in (logits - logits.mean(1, keepdim=True)).sum(0)[labels]:
        gradient = torch.autograd.grad(lead, seen[0], retain_graph=True)[0][:, 1 : 1 + PROBE_TOKENS]
        directions.append(functional.normalize(gradient.flatten(1)).view_as(gradient).mean((0, 1)).cpu())
    leanings = torch.stack(directions) @ word_vectors(model, shares).T
    spread, mean = torch.std_mean(leanings[:, shares > 0], 1, keepdim=True)
    leaning = ((leanings - mean) / spread.clamp(min=1e-12)).amax(0).clamp(0, MAX_LEANING)
    return functional.normalize(shares * leaning.exp(), p=1, dim=0).clamp(min=LEAST_SHARE)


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
