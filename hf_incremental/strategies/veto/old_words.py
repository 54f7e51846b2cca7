"""A guess at the words of a classifier's old rows, from its vocabulary and its weights."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data import evaluating
from hf_incremental.types import Model, Processor

# Zipf's law, and the shares of single characters, which vocabularies do not list by frequency.
RANK_OFFSET = 3
CHARACTER_SHARE = 0.001
CHARACTER_SHARES = {".": 0.05, ",": 0.04, "a": 0.02, "i": 0.01, "'": 0.01}
LEAST_SHARE = 1e-8
MAX_LEANING = 4
PROBES, PROBE_TOKENS = 128, 4
# A label's typical words are the most leaning of a pool, in which rare words are a little favoured.
POOL, POOL_POWER, TYPICAL_WORDS = 30_000, 0.8, 900
TEXT_WORDS = (2, 12)
TYPICAL_SHARE = (0.1, 0.5)


def word_shares(tokenizer: Processor, size: int) -> Tensor:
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


def word_vectors(model: Model, shares: Tensor) -> Tensor:
    weight = model.get_input_embeddings().weight.detach().cpu()
    return functional.normalize(weight - weight[shares > LEAST_SHARE].mean(0), dim=1)


@dataclass(frozen=True)
class OldWords:
    ordinary: Tensor  # (tokens,), shares of any text
    leanings: Tensor  # (labels, tokens), how far each raises the logit: to first order, in standard deviations
    frame: list[int]
    """The special tokens before and after a text."""

    @classmethod
    @torch.enable_grad()
    def of(cls, model: Model, tokenizer: Processor, labels: Tensor, seed: int) -> "OldWords":
        table, frame = model.get_input_embeddings(), tokenizer("")["input_ids"]
        shares, generator = word_shares(tokenizer, len(table.weight)), torch.Generator().manual_seed(seed)
        words = shares.sqrt().multinomial(PROBES * PROBE_TOKENS, True, generator=generator).view(PROBES, -1)
        probes = torch.tensor([[frame[0], *text, frame[1]] for text in words.tolist()], device=model.device)
        seen: list[Tensor] = []
        with evaluating(model), table.register_forward_hook(lambda _, inputs, output: seen.append(output)):
            logits = model(input_ids=probes)["logits"].float()
        directions = []
        for lead in (logits - logits.mean(1, keepdim=True)).sum(0)[labels]:
            gradient = torch.autograd.grad(lead, seen[0], retain_graph=True)[0][:, 1:-1]
            directions.append(functional.normalize(gradient.flatten(1)).view_as(gradient).mean((0, 1)).cpu())
        leanings = torch.stack(directions) @ word_vectors(model, shares).T
        spread, mean = torch.std_mean(leanings[:, shares > 0], 1, keepdim=True)
        return cls(shares, (leanings - mean) / spread.clamp(min=1e-12), frame)

    def shares(self) -> Tensor:
        """Those of ordinary text, with more of the words that lean toward a label."""
        tilted = self.ordinary * self.leanings.amax(0).clamp(0, MAX_LEANING).exp()
        return functional.normalize(tilted, p=1, dim=0).clamp(min=LEAST_SHARE)

    def texts(self, count: int, seed: int) -> list[Tensor]:
        """Random strings of words, some of which are typical of one label. The most frequent token ends them."""
        chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        common = self.shares().multinomial(POOL, True, generator=generator).tolist()
        pool = self.ordinary.pow(POOL_POWER).multinomial(POOL, True, generator=generator)
        typical, stop = pool[self.leanings[:, pool].topk(TYPICAL_WORDS).indices].tolist(), int(self.ordinary.argmax())
        texts = []
        for at in range(count):
            size = chance.randint(*TEXT_WORDS)
            own = max(1, round(size * chance.uniform(*TYPICAL_SHARE)))
            words = chance.choices(typical[at % len(typical)], k=own) + chance.choices(common, k=size - own)
            texts.append(torch.tensor([self.frame[0], *chance.sample(words, size), stop, self.frame[1]]))
        return texts
