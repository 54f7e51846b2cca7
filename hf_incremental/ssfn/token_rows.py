"""Give a sentence encoder each text as it was trained on it, whoever tokenized the rows. Padding is on the right."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.data.padding import MASK, SEGMENTS, Batch
from hf_incremental.data.text_format import TextFormat


def formatted(inputs: Batch, text_format: TextFormat) -> Batch:
    """With the prompt and the length limit, which a plain tokenizer such as `pipeline`'s does not know of."""
    ids = inputs["input_ids"]
    # An export's own tokenizer has seen to both.
    if torch.compiler.is_exporting() or not (text_format.prompt_ids or ids.shape[1] > (text_format.max_tokens or 1e30)):
        return inputs
    lengths = _lengths(inputs)
    start = torch.full_like(lengths, text_format.opening)
    return _texts(inputs, lengths, start, lengths - text_format.closing, text_format)


def separated(inputs: Batch, text_format: TextFormat) -> Batch:
    """All first texts of the pairs, then all second ones. A row without a separator has an empty second text."""
    lengths, middle = _lengths(inputs), _first_end(inputs, text_format)
    end = lengths - text_format.closing
    start = torch.cat([torch.full_like(middle, text_format.opening), middle + len(text_format.separator)])
    twice = {"input_ids": inputs["input_ids"].repeat(2, 1)}
    return _texts(twice, lengths.repeat(2), start, torch.cat([middle, end]), text_format)


def is_pair(inputs: Batch, text_format: TextFormat) -> Tensor:
    return _first_end(inputs, text_format) < _lengths(inputs) - text_format.closing


def _lengths(inputs: Mapping[str, Tensor]) -> Tensor:
    return inputs.get(MASK, torch.ones_like(inputs["input_ids"])).long().sum(1)


def _first_end(inputs: Batch, text_format: TextFormat) -> Tensor:
    """The position of the first separator, or else of the closing tokens."""
    ids, end = inputs["input_ids"], _lengths(inputs) - text_format.closing
    positions = torch.arange(ids.shape[1], device=ids.device)
    is_separator = (ids == text_format.separator[0]) & (positions >= text_format.opening)
    return torch.minimum(torch.where(is_separator, positions, end[:, None]).amin(1), end)


def _texts(inputs: Batch, lengths: Tensor, start: Tensor, stop: Tensor, text_format: TextFormat) -> Batch:
    """Each row's opening tokens, the prompt if it lacks that, its tokens from `start` to `stop`, and its closing."""
    ids, opening, closing = inputs["input_ids"], text_format.opening, text_format.closing
    is_exporting, width = torch.compiler.is_exporting(), ids.shape[1]
    prompt = [] if is_exporting else text_format.prompt_ids
    added = torch.zeros_like(start)
    if prompt:
        added = len(prompt) * ((start <= stop) & ~_has_prompt(ids, start, text_format))
    end = opening + added + (stop - start).clamp_min(0)
    end = end.clamp_max(text_format.max_tokens - closing) if text_format.max_tokens else end
    # A graph's shapes cannot follow its values.
    size = torch.sym_min(width, text_format.max_tokens or width) if is_exporting else int(end.max()) + closing
    at = torch.arange(size, device=ids.device)
    lengths, start, added, end = (one[:, None] for one in (lengths, start, added, end))
    source = torch.where(at < opening + added, width + at - opening, start + at - opening - added)
    source = torch.where(at < opening, at, torch.where(at < end, source, lengths - closing + at - end))
    source = source.clamp_min(0).clamp_max(width + len(prompt) - 1)
    if prompt:
        ids = torch.cat([ids, ids.new_tensor(prompt).expand(len(ids), -1)], dim=1)
    texts = {"input_ids": ids.gather(1, source), MASK: (at < end + closing).long()}
    if SEGMENTS in inputs:
        texts[SEGMENTS] = functional.pad(inputs[SEGMENTS], (0, len(prompt))).gather(1, source)
    return texts


def _has_prompt(ids: Tensor, start: Tensor, text_format: TextFormat) -> Tensor:
    # Unless a space follows it, the prompt's last token may have merged with the text.
    known = text_format.prompt_ids[: None if text_format.prompt.endswith(" ") else -1] or text_format.prompt_ids
    places = start[:, None] + torch.arange(len(known), device=ids.device)
    return (ids.gather(1, places.clamp_max(ids.shape[1] - 1)) == ids.new_tensor(known)).all(1)
