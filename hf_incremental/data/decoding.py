"""Decode many sequences in step, each following a script that mixes given tokens with the model's own.

Unlike `generate`, it reads a shared prompt once, needs no padding, drops a sequence when it ends, and keeps the
distributions that the tokens were drawn from, which distillation would otherwise compute again.
"""

import sys
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from hf_incremental.architecture import input_names
from hf_incremental.data.inference import Inference, on_device
from hf_incremental.data.padding import IGNORED, MASK, Batch, Padding
from hf_incremental.types import Model

LIKELIEST = 64
# A step reads one token of each sequence, so a batch may have more of them than one of whole examples.
ROWS_PER_EXAMPLE, MAX_ROWS = 32, 256
# Of a batch's given tokens in one pass, and of all its tokens, which the cache holds.
PASS_TOKENS, CACHE_TOKENS = 1024, 16384
Likeliest = tuple[Tensor, Tensor]
"""What is kept of distributions over a vocabulary: their likeliest tokens' log-probabilities, and the ids of those."""
type Writing[T] = Generator[None, Likeliest, T]
"""Yields when it needs the distribution of its transcript's next token, and then adds at least one token."""


def likeliest(logits: Tensor) -> Likeliest:
    values, ids = logits.float().topk(min(LIKELIEST, logits.shape[-1]))
    return values - logits.float().logsumexp(-1, keepdim=True), ids.int()


def divergence(logits: Tensor, previous: Tensor, ids: Tensor) -> Tensor:
    """KL(previous ‖ present) at each position, over the likeliest tokens and all others taken as one."""
    present = logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids.long())
    previous_rest, present_rest = ((1 - values.exp().sum(-1)).clamp(min=1e-6) for values in (previous, present))
    return (previous.exp() * (previous - present)).sum(-1) + previous_rest * (previous_rest / present_rest).log()


@dataclass
class Transcript:
    tokens: list[int]
    source: list[int] | None = None
    """For an encoder-decoder, whose decoder reads `tokens`."""
    targets: dict[int, Likeliest] = field(default_factory=dict)
    """By the position of the token that was drawn from each."""

    @classmethod
    def of(cls, model: Model, prompt: list[int]) -> Transcript:
        if model.config.is_encoder_decoder:
            own = model.generation_config
            return cls([start if (start := own.decoder_start_token_id) is not None else own.bos_token_id or 0], prompt)
        return cls(prompt)

    def write(
        self, limit: int, ends: Container[int], random: np.random.Generator | None = None, temperature: float = 1.0
    ) -> Writing[bool]:
        """Up to and with an end token, and say whether one came. Without `random`, it takes the likeliest tokens."""
        for _ in range(limit):
            values, ids = self.targets[len(self.tokens)] = yield
            place = np.argmax(values.numpy() + temperature * random.gumbel(size=len(ids))) if random else 0
            self.tokens.append(int(ids[place]))
            if self.tokens[-1] in ends:
                return True
        return False

    def written(self) -> list[int]:
        return [self.tokens[at] for at in self.targets]

    def distributions(self) -> Likeliest:
        values, ids = zip(*self.targets.values(), strict=True)
        return torch.stack(values), torch.stack(ids)

    def example(self) -> Batch:
        labels = torch.tensor([token if at in self.targets else IGNORED for at, token in enumerate(self.tokens)])
        if self.source is None:
            return {"input_ids": torch.tensor(self.tokens), "labels": labels}
        return {"input_ids": torch.tensor(self.source), "labels": labels[1:]}


Script = tuple[Transcript, Callable[[Transcript], Writing[object]]]


def decoded(inference: Inference, groups: Sequence[Sequence[Script]], description: str | None) -> list[Transcript]:
    """The transcripts, once their scripts have run. Those of a group should begin alike, since they share batches."""
    batches = []
    for group in filter(None, groups):
        # Scripts add about so many tokens.
        rows = CACHE_TOKENS // (max(len(one.source or one.tokens) for one, _ in group) + 64)
        size = max(1, min(rows, MAX_ROWS, ROWS_PER_EXAMPLE * (inference.max_rows or MAX_ROWS)))
        batches += [group[start : start + size] for start in range(0, len(group), size)]

    def written(batch: Sequence[Script]) -> list[Transcript]:
        _decode(inference.model, batch)
        return [one for one, _ in batch]

    return [one for batch in inference.generate(batches, written, description) for one in batch]


def _decode(model: Model, scripts: Sequence[Script]) -> None:
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or sys.maxsize
    rows = [(one, writing) for one, script in scripts if _goes_on(one, writing := script(one), None, limit)]
    if not rows:
        return
    decoder, read = _Decoder(model, [one.source for one, _ in rows if one.source is not None]), 0
    if not model.config.is_encoder_decoder and (read := len(commonprefix([one.tokens[:-1] for one, _ in rows]))):
        decoder.read([rows[0][0].tokens[:read]])
        decoder.keep([0] * len(rows))
    while rows:
        end = min(read + max(1, PASS_TOKENS // len(rows)), *(len(one.tokens) for one, _ in rows))
        logits, read = decoder.read([one.tokens[read:end] for one, _ in rows]), end
        asking = [row for row, (one, _) in enumerate(rows) if len(one.tokens) == end]
        found = zip(asking, *(part.cpu() for part in likeliest(logits[asking])), strict=True)
        if ended := {row for row, *own in found if not _goes_on(rows[row][0], rows[row][1], own, limit)}:
            kept = [row for row in range(len(rows)) if row not in ended]
            rows = [rows[row] for row in kept]
            decoder.keep(kept)


def _goes_on(transcript: Transcript, writing: Writing[object], distribution: Any, limit: int) -> bool:
    with suppress(StopIteration):
        writing.send(distribution)
        if len(transcript.tokens) < limit:
            return True
    del transcript.tokens[limit:]
    return False


class _Decoder:
    """A model, and its cache of what each sequence has read."""

    def __init__(self, model: Model, sources: list[list[int]]) -> None:
        self._model, self._like, self._caches = model, next(model.parameters()), dict[str, Cache]()
        self._inputs: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in input_names(model) else {}
        self._read: Tensor | None = None
        if sources:
            batch = on_device(Padding().join([{"input_ids": torch.tensor(ids)} for ids in sources]), self._like)
            self._inputs |= {MASK: batch[MASK], "encoder_outputs": (model.get_encoder()(**batch)[0],)}

    def read(self, tokens: list[list[int]]) -> Tensor:
        """The logits after each sequence's last token."""
        name = "decoder_input_ids" if MASK in self._inputs else "input_ids"
        ids = torch.tensor(tokens, device=self._like.device)
        # A model that returns no cache must read everything again.
        ids = self._read = ids if self._caches or self._read is None else torch.cat([self._read, ids], 1)
        outputs = self._model(**{name: ids}, **self._inputs, **self._caches, use_cache=True)
        # Architectures and releases have several names for it, the same among inputs and outputs.
        self._caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        return outputs["logits"][:, -1]

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, dtype=torch.long, device=self._like.device)
        self._read = None if self._read is None else self._read[index]
        for cache in self._caches.values():
            cache.reorder_cache(index)
        if MASK in self._inputs:
            states = self._inputs["encoder_outputs"][0]
            self._inputs |= {MASK: self._inputs[MASK][index], "encoder_outputs": (states[index],)}
