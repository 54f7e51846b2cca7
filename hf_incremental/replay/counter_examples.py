"""Texts that a new label must not take, made from a model's vocabulary where no old text is left."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Text = list[int]

# Zipf's law, and the shares of single characters, which vocabularies do not list by frequency.
RANK_OFFSET = 3
CHARACTER_SHARE = 0.001
CHARACTER_SHARES = {".": 0.05, ",": 0.04, "a": 0.02, "i": 0.01, "'": 0.01}
LEAST_SHARE = 1e-8
MAX_LEANING = 4
MAX_SCORE = 4
# The score is fitted on the new rows' words and those of at least this share.
FITTED_SHARE = 3e-5
RIDGE = 0.03
TYPICAL_SHARE = 0.03
POOL = 30_000


def word_shares(tokenizer: Any, size: int) -> Tensor:
    """Each token's share of ordinary text, from its rank: vocabularies list frequent words first."""
    decoded = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))], skip_special_tokens=True)
    pieces = [piece.strip().removeprefix("##") for piece in decoded]
    words = [token for token, piece in enumerate(pieces) if len(piece) > 1 and piece.isalpha()]
    shares = torch.zeros(size)
    shares[words] = functional.normalize(1 / (torch.arange(len(words)) + RANK_OFFSET), p=1, dim=0)
    for token, piece in enumerate(pieces):
        if len(piece) == 1 and piece.isascii() and piece.isprintable():
            shares[token] = CHARACTER_SHARES.get(decoded[token].strip().lower(), CHARACTER_SHARE)
    return functional.normalize(shares, p=1, dim=0)


def old_shares(shares: Tensor, leanings: Tensor) -> Tensor:
    """A guess at the old rows' words: ordinary text, with more of the words that lean toward an old label."""
    return functional.normalize(shares * leanings.amax(0).clamp(0, MAX_LEANING).exp(), p=1, dim=0) + LEAST_SHARE


@torch.enable_grad()
def word_scores(texts: Sequence[Text], old: Tensor, vectors: Tensor) -> Tensor:
    """For each token, the log of how much more frequent it is in `texts` than its share in `old`.

    A logistic regression on the tokens' `vectors` gives the prior, so that words like those seen score high too.
    """
    counts = torch.tensor([token for text in texts for token in text]).bincount(minlength=len(old)).float()
    fitted, total = (counts > 0) | (old > FITTED_SHARE), counts.sum()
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


class Scrambler:
    """Makes examples and counter-examples from the same texts. Both are scrambled, or grammar would tell them apart,
    and every real text would count as an example."""

    def __init__(self, texts: Sequence[Text], shares: Tensor, leanings: Tensor, seed: int) -> None:
        self._texts, self._chance = texts, random.Random(seed)
        self._own = [token for text in texts for token in text]
        self._ordinariness = {
            token: float(shares[token]) * len(self._own) / count for token, count in Counter(self._own).items()
        }
        generator = torch.Generator().manual_seed(seed)
        self._ordinary = shares.multinomial(POOL, True, generator=generator).tolist()
        self._stop = max(set(self._ordinary), key=lambda token: float(shares[token]))
        pool = shares.pow(0.8).multinomial(POOL, True, generator=generator)
        self._typical = pool[leanings[:, pool].topk(int(TYPICAL_SHARE * POOL)).indices].tolist()

    def example(self) -> Text:
        """A text, half of the time with words swapped for those of the others, and with a few stray words."""
        chance = self._chance
        text, swapped = chance.choice(self._texts), max(0, chance.uniform(-1, 1))
        text = [chance.choice(self._own) if chance.random() < swapped else token for token in text[:-1]] + text[-1:]
        return self._shuffled([chance.choice(self._ordinary) if chance.random() < 0.05 else token for token in text])

    def counter_example(self) -> Text:
        """A text whose telling words have given way to ordinary ones, and mostly to some that an old label owns."""
        chance, text = self._chance, self._of_any_length()
        typical, replaced = chance.choice(self._typical), chance.uniform(0.6, 1)
        leaning = chance.uniform(0, 0.5) if chance.random() < 0.7 else 0
        words = [
            chance.choice(typical if chance.random() < leaning else self._ordinary)
            if chance.random() < max(replaced, 1 - self._ordinariness[token])
            else token
            for token in text
        ]
        if leaning:
            words[chance.randrange(len(words))] = chance.choice(typical)
        if chance.random() < 0.5:
            words[-1] = chance.choice([text[-1], self._stop])
        return self._shuffled(words)

    def _of_any_length(self) -> Text:
        chance = self._chance
        text, draw = chance.choice(self._texts), chance.random()
        if draw < 0.15:
            return text + chance.choice(self._texts)
        if draw < 0.3:
            size = chance.randint(min(len(text), 2), len(text))
            return text[chance.randint(0, len(text) - size) :][:size]
        return text

    def _shuffled(self, text: Text) -> Text:
        return self._chance.sample(text[:-1], len(text) - 1) + text[-1:] if self._chance.random() < 0.3 else text
