"""Keep new labels from taking texts that lack their words, in a classifier whose old rows are gone.

A new label's logit gains `WEIGHT` × (the text's mean word score − a threshold). The labels that a task adds share one
channel for that. Training would blur the channels, so each task clears them first, and writes them anew from a `Veto`.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data.labels import model_labels
from hf_incremental.head import head_inputs, head_values, set_head
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.veto.channels import Channels, Forward
from hf_incremental.strategies.veto.old_words import LEAST_SHARE, word_vectors
from hf_incremental.strategies.veto.word_scores import word_scores
from hf_incremental.types import Model

PREFIX = "veto."
WEIGHT = 14.0
FOLDS = 5
# Of the new rows, each scored as if it had not been seen.
ACCEPTED_SHARE = 0.94
# A higher one would turn away new rows, and save few old ones.
MAX_THRESHOLD = 1.0
# The cosine between the mean scores and what reaches the head.
MIN_FIDELITY = 0.7
# How far the channels may move the logits by themselves, on average.
MAX_DISTURBANCE = 1.0


@dataclass(frozen=True)
class Veto:
    site: Tensor
    old: Tensor  # (tokens,), the guess at their shares in the old rows
    counts: Tensor  # (channels, tokens), in the rows of each channel's labels
    thresholds: Tensor  # (channels,)
    members: Tensor  # (labels, channels), 1 where the label reads the channel

    @classmethod
    def empty(cls, site: Tensor, old: Tensor) -> "Veto":
        return cls(site, old, torch.zeros(0, len(old)), torch.zeros(0), torch.zeros(0, 0))

    def tensors(self) -> dict[str, Tensor]:
        return {PREFIX + field.name: getattr(self, field.name).contiguous() for field in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Veto | None":
        if PREFIX + "site" not in tensors:
            return None
        return cls(**{field.name: tensors[PREFIX + field.name] for field in fields(cls)})

    def __len__(self) -> int:
        return len(self.thresholds)

    def grown(self, labels: int, tokens: int = 0) -> "Veto":
        """With room for a larger head and vocabulary."""
        more = (0, max(0, tokens - len(self.old)))
        return replace(
            self,
            old=functional.pad(self.old, more, value=LEAST_SHARE),
            counts=functional.pad(self.counts, more),
            members=torch.cat([self.members, torch.zeros(labels - len(self.members), len(self))]),
        )

    def opened(self, members: Tensor) -> "Veto":
        """With one more channel, for the labels where `members` is true."""
        return replace(
            self,
            counts=functional.pad(self.counts, (0, 0, 0, 1)),
            thresholds=functional.pad(self.thresholds, (0, 1)),
            members=torch.cat([self.members, members[:, None]], 1),
        )

    def counted(self, texts: Sequence[Tensor], labels: Tensor) -> "Veto":
        """With the words of more rows. A text is its token ids, with the special first and last."""
        parts = ([texts[at] for at in rows.nonzero()[:, 0]] for rows in self.members[labels].T)
        return replace(self, counts=self.counts + torch.stack([self._count(part) for part in parts]))

    def _count(self, texts: Sequence[Tensor]) -> Tensor:
        words = torch.cat([torch.zeros(0, dtype=torch.long), *(text[1:-1] for text in texts)])
        return words.bincount(minlength=len(self.old)).float()

    def _scores(self, counts: Tensor, vectors: Tensor, text: Tensor) -> Tensor:
        return word_scores(counts, self.old, vectors).index_fill(0, text[[0, -1]], 0)

    def calibrated(self, model: Model, texts: Sequence[Tensor], margins: Tensor) -> "Veto":
        """With the last channel's threshold set on counted `texts`, whose labels lead by `margins` without a veto."""
        vectors, bars = word_vectors(model, self.old), margins / WEIGHT
        for fold in range(FOLDS):
            part = texts[fold::FOLDS]
            bars[fold::FOLDS] += _means(self._scores(self.counts[-1] - self._count(part), vectors, part[0]), part)
        threshold = bars.quantile(1 - ACCEPTED_SHARE).clamp(max=MAX_THRESHOLD)
        return replace(self, thresholds=torch.cat([self.thresholds[:-1], threshold[None]]))

    def clear(self, model: Model, statistics: LabelStatistics) -> LabelStatistics:
        """Take the channels out of the model, and their units out of `statistics`."""
        used = torch.ones(len(statistics.residual)).index_fill(0, Channels(model).clear(self.site, len(self)), 0)
        return statistics.mapped(used.diag(), torch.zeros_like(used))

    @torch.no_grad()
    def write(self, model: Model, texts: Sequence[Tensor], forward: Forward) -> None:
        """Into a cleared model. `forward` runs it on `texts`, to measure how strongly the channels arrive."""
        vectors = word_vectors(model, self.old)
        scores = torch.stack([self._scores(counts, vectors, texts[0]) for counts in self.counts])
        channels, before = Channels(model), forward()
        reading = channels.carry(self.site, scores, self.thresholds, forward)
        with head_inputs(model) as seen:
            is_harmless = (forward() - before).abs().mean() < MAX_DISTURBANCE
        arrived = (seen[0].float().cpu() @ reading.T).flatten()
        sent = (_means(scores, texts) - self.thresholds).flatten()
        if not (is_harmless and functional.cosine_similarity(arrived, sent, dim=0) > MIN_FIDELITY):
            logging.getLogger(__name__).warning("Word scores do not pass cleanly through the model, so it has no veto.")
            channels.clear(self.site, len(self))
            return
        weight, bias = head_values(model)
        gain = WEIGHT * sent.abs().sum() / arrived.abs().sum()
        # Behind a ReLU the two signs arrive apart. High scores then add nothing, since old rows may share the words.
        read = reading.clamp(max=0) if bool((seen[0] >= 0).all()) else reading
        weight = weight.where(~reading.any(0), gain * self.members @ read)
        set_head(model, model_labels(model), weight, bias)


def _means(scores: Tensor, texts: Sequence[Tensor]) -> Tensor:
    return torch.stack([scores[..., text].mean(-1) for text in texts])
