"""Rows that a language model samples from itself, to stand in for old data that is gone."""

from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig

from hf_incremental.backend.distributed import all_shares, own_share
from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data import Batch, evaluating
from hf_incremental.data.padding import IGNORED, Padding
from hf_incremental.tasks import LanguageTask
from hf_incremental.tasks.language import CausalLM, Seq2Seq

BATCH_ROWS = 64
FILLING_ROUNDS = 8
MASKED_SHARE = 0.15
SOURCE_TOKENS = 8
RANDOM_TOKENS = 16


@torch.no_grad()
def generated_rows(
    model: Any, kind: LanguageTask, tokenizer: Any, count: int, length: int, seed: int, progress: str | None = None
) -> list[Batch]:
    """Up to `count` rows of up to `length` tokens, drawn from the model's whole distribution. A cut or sharpened one
    would leave the rest of it unprotected."""
    sample = _causal if isinstance(kind, CausalLM) else _pairs if isinstance(kind, Seq2Seq) else _filled
    sizes = [min(BATCH_ROWS, count - start) for start in range(0, count, BATCH_ROWS)]
    devices = [] if model.device.type == "cpu" else [model.device]
    with evaluating(model), fast_inference(model), torch.random.fork_rng(devices):
        batches = []
        for number, size in tqdm(list(own_share(enumerate(sizes))), desc=progress, disable=not progress, leave=False):
            # A seed for each batch gives the same rows on any number of processes.
            torch.manual_seed(seed + number * BATCH_ROWS)
            batches.append(sample(model, tokenizer, size, length))
    return [row for batch in all_shares(batches) for row in batch]


def random_rows(model: Any, tokenizer: Any, count: int, seed: int) -> list[Batch]:
    """Texts of random tokens, for a model that cannot generate any. There are none for images or audio."""
    if model.main_input_name != "input_ids" or tokenizer is None:
        return []
    words = torch.randint(len(tokenizer), (count, RANDOM_TOKENS), generator=torch.Generator().manual_seed(seed))
    # Short ones are about one thing, as real rows are. Long ones all come out near the average.
    cut = [row[: 1 + index % RANDOM_TOKENS] for index, row in enumerate(words.tolist())]
    texts = tokenizer.batch_decode(cut, skip_special_tokens=True)
    rows = tokenizer(texts, truncation=True, max_length=RANDOM_TOKENS)["input_ids"]
    return [{"input_ids": torch.tensor(ids)} for ids in rows if ids]


def _sampled(model: Any, inputs: Batch, length: int, least: int) -> list[Tensor]:
    """Continuations up to their end token, without the token that they started from."""
    own = model.generation_config
    ends = torch.tensor([] if own.eos_token_id is None else own.eos_token_id, dtype=torch.long).flatten()
    plain = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    settings = GenerationConfig(
        do_sample=True,
        num_beams=1,
        min_length=0,
        min_new_tokens=min(least, length),
        max_new_tokens=length,
        pad_token_id=own.pad_token_id or 0,
        use_cache=True,
        **plain,
    )
    tokens = model.generate(
        **{key: value.to(model.device) for key, value in inputs.items()}, generation_config=settings
    )
    rows = tokens[:, 1:].cpu()
    is_end = torch.isin(rows, ends).int()
    return [row[before == 0] for row, before in zip(rows, is_end.cumsum(1) - is_end, strict=True)]


def _causal(model: Any, tokenizer: Any, count: int, length: int) -> list[Batch]:
    named = (getattr(owner, f"{name}_token_id", None) for name in ("bos", "eos") for owner in (tokenizer, model.config))
    start = next((token for token in named if isinstance(token, int)), None)
    first = _random_tokens(model, count, 1) if start is None else torch.full((count, 1), start)
    texts = _sampled(model, {"input_ids": first, "attention_mask": torch.ones_like(first)}, length - 1, length // 8)
    rows = [torch.cat(parts) for parts in zip(first, texts, strict=True)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def _pairs(model: Any, tokenizer: Any, count: int, length: int) -> list[Batch]:
    """The model's answers to random tokens are texts of its own kind, and serve as the sources."""
    padding = Padding.of(model, tokenizer)
    noise = [{"input_ids": ids} for ids in _random_tokens(model, count, min(length, SOURCE_TOKENS))]
    sources = [{"input_ids": ids} for ids in _sampled(model, padding.join(noise), length, length // 4)]
    targets = _sampled(model, padding.join(sources), length, 1)
    return [source | {"labels": labels} for source, labels in zip(sources, targets, strict=True)]


def _filled(model: Any, tokenizer: Any, count: int, length: int) -> list[Batch]:
    """Texts that start as masks alone, and are filled a part at a time."""
    ids = torch.full((count, length), tokenizer.mask_token_id)
    frame = tokenizer("")["input_ids"]
    if len(frame) == 2:
        ids[:, 0], ids[:, -1] = frame
    is_text, ids = ids == tokenizer.mask_token_id, ids.to(model.device)
    turns = torch.randint(FILLING_ROUNDS, ids.shape).masked_fill(~is_text, -1).to(model.device)
    for turn in range(FILLING_ROUNDS):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids))["logits"][turns == turn].float()
        logits[:, tokenizer.all_special_ids] = -torch.inf
        ids[turns == turn] = logits.softmax(-1).multinomial(1)[:, 0]
    ids = ids.cpu()
    draws = torch.rand(ids.shape).masked_fill(~is_text, 1)
    hidden = (draws < MASKED_SHARE) | (draws == draws.min(1, keepdim=True)[0])
    pairs = zip(ids.masked_fill(hidden, tokenizer.mask_token_id), ids.masked_fill(~hidden, IGNORED), strict=True)
    return [{"input_ids": inputs, "labels": labels} for inputs, labels in pairs]


def _random_tokens(model: Any, count: int, length: int) -> Tensor:
    return torch.randint(len(model.get_input_embeddings().weight), (count, length))
