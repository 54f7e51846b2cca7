"""Examples that a language model samples from itself.

Each example has random numbers of its own, so the result depends neither on the batch size nor on the processes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from hf_incremental.data import Batch, Inference
from hf_incremental.data.padding import IGNORED, Padding
from hf_incremental.types import Model, Processor

BATCH_ROWS = 64
FILLING_ROUNDS = 8
MASKED_SHARE = 0.15
SOURCE_TOKENS = 8
RANDOM_TOKENS = 16
Sampler = Callable[[Model, Processor, Tensor], list[Batch]]
"""Its tensor holds three uniform random numbers for each example and token: (3, examples, length)."""


def generated(
    inference: Inference, sample: Sampler, tokenizer: Processor, count: int, length: int, seed: int
) -> list[Batch]:
    """From the model's whole distribution. A cut or sharpened one would leave the rest of it unprotected."""
    draws = torch.rand(3, count, length, generator=torch.Generator().manual_seed(seed))
    parts = draws.split(min(BATCH_ROWS, inference.max_rows or BATCH_ROWS), 1)
    batches = inference.generate(parts, partial(sample, inference.model, tokenizer), "Generating replay data")
    return [row for batch in batches for row in batch]


def random_texts(model: Model, tokenizer: Processor | None, count: int, seed: int) -> list[Batch]:
    """For a model that cannot generate any. There are none for images or audio."""
    if model.main_input_name != "input_ids" or tokenizer is None:
        return []
    words = torch.randint(len(tokenizer), (count, RANDOM_TOKENS), generator=torch.Generator().manual_seed(seed))
    # Short ones are about one thing, as real examples are. Long ones all come out near the average.
    cut = [row[: 1 + index % RANDOM_TOKENS] for index, row in enumerate(words.tolist())]
    texts = tokenizer.batch_decode(cut, skip_special_tokens=True)
    rows = tokenizer(texts, truncation=True, max_length=RANDOM_TOKENS)["input_ids"]
    return [{"input_ids": torch.tensor(ids)} for ids in rows if ids]


def continuations(model: Model, tokenizer: Processor, draws: Tensor) -> list[Batch]:
    named = (getattr(owner, f"{name}_token_id", None) for name in ("bos", "eos") for owner in (tokenizer, model.config))
    start = next((token for token in named if isinstance(token, int)), None)
    first = _any_tokens(model, draws[0, :, :1]) if start is None else torch.full((draws.shape[1], 1), start)
    inputs = {"input_ids": first, "attention_mask": torch.ones_like(first)}
    texts = _sampled(model, inputs, draws[0, :, 1:], draws.shape[2] // 8)
    return [dict.fromkeys(("input_ids", "labels"), torch.cat(parts)) for parts in zip(first, texts, strict=True)]


def answers(model: Model, tokenizer: Processor, draws: Tensor) -> list[Batch]:
    """The model's answers to random tokens are texts like its own, and serve as the sources."""
    padding = Padding.of(model, tokenizer)
    noise = [{"input_ids": ids} for ids in _any_tokens(model, draws[0, :, :SOURCE_TOKENS])]
    sources = [{"input_ids": ids} for ids in _sampled(model, padding.join(noise), draws[1], draws.shape[2] // 4)]
    targets = _sampled(model, padding.join(sources), draws[2], 1)
    return [source | {"labels": labels} for source, labels in zip(sources, targets, strict=True)]


def filled_masks(model: Model, tokenizer: Processor, draws: Tensor) -> list[Batch]:
    """Texts that start as masks alone, and are filled a part at a time."""
    if (mask := getattr(tokenizer, "mask_token_id", None)) is None:
        return []
    ids, frame = torch.full(draws.shape[1:], mask), tokenizer("")["input_ids"]
    if len(frame) == 2:
        ids[:, 0], ids[:, -1] = frame
    is_text, ids = ids == mask, ids.to(model.device)
    turns = (draws[0] * FILLING_ROUNDS).long().masked_fill(~is_text, -1)
    for turn in range(FILLING_ROUNDS):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids))["logits"][turns == turn].float()
        logits[:, tokenizer.all_special_ids] = -torch.inf
        ids[turns == turn] = _drawn(logits, draws[1][turns == turn])[:, 0]
    ids, chances = ids.cpu(), draws[2].masked_fill(~is_text, 1)
    hidden = (chances < MASKED_SHARE) | (chances == chances.min(1, keepdim=True)[0])
    pairs = zip(ids.masked_fill(hidden, mask), ids.masked_fill(~hidden, IGNORED), strict=True)
    return [{"input_ids": inputs, "labels": labels} for inputs, labels in pairs]


def _sampled(model: Model, inputs: Batch, draws: Tensor, least: int) -> list[Tensor]:
    """Continuations up to their end token, without the token that they started from."""
    own = model.generation_config
    ends = torch.tensor([] if own.eos_token_id is None else own.eos_token_id, dtype=torch.long).flatten()

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        place = tokens.shape[1] - 1
        logits = logits.index_fill(1, ends.to(logits.device), -torch.inf) if place < least else logits
        return torch.full_like(logits, -torch.inf).scatter_(1, _drawn(logits, draws[:, place]), 0)

    plain = {"do_sample": False, "num_beams": 1, "min_length": 0, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    settings = GenerationConfig(
        max_new_tokens=draws.shape[1], pad_token_id=own.pad_token_id or 0, use_cache=True, **plain
    )
    inputs = {key: value.to(model.device) for key, value in inputs.items()}
    # `Inference` keeps the processes of a sharded model in step.
    options = {"generation_config": settings, "logits_processor": LogitsProcessorList([choose]), "synced_gpus": False}
    rows = model.generate(**inputs, **options)[:, 1:].cpu()
    is_end = torch.isin(rows, ends).int()
    return [row[before == 0] for row, before in zip(rows, is_end.cumsum(1) - is_end, strict=True)]


def _drawn(logits: Tensor, draws: Tensor) -> Tensor:
    """For each row of logits, the token at which the cumulative probability passes its draw."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    limits = draws.to(cumulative)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, limits, right=True).clamp(max=logits.shape[-1] - 1)


def _any_tokens(model: Model, draws: Tensor) -> Tensor:
    return (draws * len(model.get_input_embeddings().weight)).long()
