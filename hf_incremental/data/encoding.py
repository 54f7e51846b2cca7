"""Turn raw texts, images and audio into model inputs."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

from hf_incremental.architecture import is_tagger, unwrapped
from hf_incremental.data.long_texts import shortened
from hf_incremental.data.padding import Batch, Padding
from hf_incremental.data.text_format import TextFormat
from hf_incremental.errors import DataError
from hf_incremental.files import decode_audio, open_image
from hf_incremental.types import Model, Processor

Item = Mapping[str, Any]
TEXT_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("text",),
)


def raw_columns(item: Item, tagger: bool = False) -> tuple[str, ...]:
    """The one or two columns of a row that has not been through a tokenizer or processor."""
    for columns in (("tokens",), ("words",), ("text",)) if tagger else (("image",), ("audio",), *TEXT_COLUMNS):
        if all(column in item for column in columns):
            return columns
    texts = tuple(column for column, value in item.items() if isinstance(value, str))
    if len(texts) != 1:
        raise DataError(
            f"The rows have no model inputs and no obvious text column, only {list(item)}. "
            "Rename the column with the texts to 'text', or tokenize the rows."
        )
    return texts


class Encoder:
    """Applies the model's tokenizer, image processor or feature extractor to the raw columns of rows."""

    def __init__(self, model: Model, processor: Processor, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self.is_text = columns not in (("image",), ("audio",))
        self.is_words = is_tagger(model)
        """A tagger's rows are lists of words, or texts whose words are set apart by spaces."""
        if processor is None:
            raise DataError(
                f"The column {columns[0]!r} is raw. Pass the model's tokenizer or processor as `processing_class`."
            )
        if self.is_text != hasattr(processor, "model_max_length"):
            kind, own = ("text", "images or audio") if self.is_text else (f"{columns[0]} files", "text")
            raise DataError(f"The rows hold {kind}, which this model cannot read. It takes {own}.")
        self._processor = processor
        self._format = TextFormat.of(model)
        self.max_tokens = max_tokens(model, processor, len(columns) == 2) if self.is_text else None

    def __call__(self, items: Sequence[Item]) -> Batch:
        values = [item[self.columns[0]] for item in items]
        if self.is_text:
            # Tensors from lists directly: the tokenizer's own conversion walks every token in Python.
            return {key: torch.tensor(value) for key, value in self._tokenize(items, padding=True).items()}
        if self.columns == ("image",):
            return dict(self._processor([open_image(value) for value in values], return_tensors="pt"))
        rate = self._processor.sampling_rate
        # One at a time, since some extractors would normalise a clip together with its padding.
        clips = (
            self._processor(
                decode_audio(value, rate), sampling_rate=rate, return_attention_mask=True, return_tensors="pt"
            )
            for value in values
        )
        return Padding().join([{key: tensor[0] for key, tensor in clip.items()} for clip in clips])

    def tokens(self, items: Sequence[Item]) -> Mapping[str, list[list[int]]]:
        return self._tokenize(items, padding=False)

    def text_hash(self, item: Item) -> int:
        text = ascii([item[column] for column in self.columns])
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def words(self, item: Item) -> list[str]:
        value = item[self.columns[0]]
        return value.split() if isinstance(value, str) else value

    def word_ids(self, items: Sequence[Item]) -> list[list[int | None]]:
        """The word that each token starts, or None."""
        tokens = self._tokenize(items, padding=False)
        rows = map(tokens.word_ids, range(len(items)))
        return [[None if word == last else word for last, word in pairwise([None, *row])] for row in rows]

    def _tokenize(self, items: Sequence[Item], padding: bool) -> Any:
        limits = {"padding": padding, "truncation": self.max_tokens is not None, "max_length": self.max_tokens}
        if self.is_words:
            # A byte-level tokenizer would run the words together, unlike those of any real text.
            space = " " * (getattr(self._processor, "add_prefix_space", None) is False)
            rows = [[space * (at > 0) + word for at, word in enumerate(self._first_words(item))] for item in items]
            return self._processor(rows, is_split_into_words=True, **limits)
        return self._processor(*([self._text(item[column]) for item in items] for column in self.columns), **limits)

    def _text(self, text: str) -> str:
        return self._format.prompt + self._short(text.lower() if self._format.lowercase else text)

    def _short(self, text: str) -> str:
        return shortened(text, self._processor, self.max_tokens)

    def _first_words(self, item: Item) -> list[str]:
        """Truncation keeps fewer words than tokens, but for the rare word that gives none."""
        most = 4 * self.max_tokens if self.max_tokens and self._processor.truncation_side == "right" else None
        return list(map(self._short, self.words(item)[:most]))


def max_tokens(model: Model, tokenizer: Processor, is_pair: bool = False) -> int | None:
    """Of a row. `is_pair` matters to an SSFN head that has yet to learn whether its rows are pairs."""
    if (declared := TextFormat.of(model)).max_tokens:
        separates = model.config.pairs or (is_pair and declared.separator and not model.config.head_shapes)
        return declared.row_tokens(getattr(tokenizer, "model_max_length", None), bool(separates))
    body = getattr(unwrapped(model), "base_model", model)
    positions = getattr(getattr(body, "config", None), "max_position_embeddings", None)
    # RoBERTa and its kin number their positions from the padding id on.
    offset = getattr(getattr(body, "embeddings", None), "padding_idx", None)
    limits = [
        getattr(tokenizer, "model_max_length", None),
        positions - offset - 1 if positions and offset is not None else positions,
    ]
    # A tokenizer without a limit reports 1e30, and some configurations report -1.
    return min((limit for limit in limits if limit and 0 < limit < 2**31), default=None)
