"""Tokenize very long texts in bounded memory. A tokenizer needs over 100 bytes for each character that it is given."""

from itertools import chain

from hf_incremental.types import Processor

PART_CHARACTERS = 50_000


def shortened(text: str, tokenizer: Processor, max_tokens: int | None) -> str:
    """As much of the text as truncation to `max_tokens` could keep, and some more."""
    size = PART_CHARACTERS
    while max_tokens and size < len(text):
        part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
        # The tokens near the cut may differ from the whole text's.
        if len(_ids(tokenizer, [part])[0]) > 2 * max_tokens:
            return part
        size *= 4
    return text


def all_token_ids(texts: list[str], tokenizer: Processor) -> list[list[int]]:
    """Without special tokens."""
    if max(map(len, texts), default=0) <= PART_CHARACTERS:
        return _ids(tokenizer, texts)
    return [list(chain.from_iterable(_ids(tokenizer, [part])[0] for part in _parts(text))) for text in texts]


def _parts(text: str) -> list[str]:
    """Cut before a space, which tokenizers join to the word after it."""
    parts, start = [], 0
    while len(text) - start > PART_CHARACTERS:
        end = text.rfind(" ", start + 1, start + PART_CHARACTERS)
        parts.append(text[start : (start := end if end > 0 else start + PART_CHARACTERS)])
    return [*parts, text[start:]]


def _ids(tokenizer: Processor, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
