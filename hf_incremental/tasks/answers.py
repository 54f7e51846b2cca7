"""A model's predictions on rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hf_incremental.data import Batch, DatasetInputs, for_each_row
from hf_incremental.data.padding import Padding, split
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.tasks import RowTask, task_type
from hf_incremental.tasks.reduced_precision import Answers
from hf_incremental.tasks.tagging import OUTSIDE, Tagging, unpadded

NEW_TOKENS = 128
Answerer = Callable[[DatasetInputs], list[Any]]
"""Gives each row's prediction and score."""


def answerer(model: Any, threshold: float | None = None, reduced_precision: bool = False) -> Answerer:
    """With `reduced_precision`, a classifier may use bfloat16."""
    kind = task_type(model)
    if isinstance(kind, Tagging):
        return lambda rows: _tags(model, rows, threshold)
    if isinstance(kind, RowTask):
        return Answers(model, kind, threshold, reduced_precision)
    if kind.flag == "masked-lm":
        raise IncrementalError("A masked language model predicts nothing for a whole row. Use `evaluate` for its loss.")
    return lambda rows: for_each_row(model, rows, partial(_generated, model, rows))


def _tags(model: Any, rows: DatasetInputs, threshold: float | None) -> list[Any]:
    """A tag for each word, up to the model's length limit. A word without tokens is outside any entity."""
    names = Tagging().names(model)
    tokens = for_each_row(model, rows, lambda batch: unpadded(model(**batch)["logits"].float().softmax(-1), batch))
    found = []
    for starts, probabilities in zip(rows.word_ids() or (), tokens, strict=True):
        scores, ids = (values.tolist() for values in probabilities.max(1))
        places = {word: place for place, word in enumerate(starts) if word is not None}
        words = [places.get(word) for word in range(max(places, default=-1) + 1)]
        sure = [at is not None and scores[at] >= (threshold or 0) for at in words]
        tags = [names[ids[at]] if at is not None and kept else OUTSIDE[0] for at, kept in zip(words, sure, strict=True)]
        found.append((tags, [1.0 if at is None else scores[at] for at in words]))
    return found


def _generated(model: Any, rows: DatasetInputs, batch: Batch) -> list[tuple[str, None]]:
    start, room = 0, NEW_TOKENS
    if not model.config.is_encoder_decoder:
        # A decoder continues from its last position, so the padding goes before the text.
        batch = Padding(rows.padding.token, "left").join(split(batch))
        start = batch["input_ids"].shape[1]
    if limit := getattr(model.config, "max_position_embeddings", None):
        room = min(room, limit - max(start, 1))
    if room < 1:
        raise DataError(f"A text fills all {limit:,} positions of the model, and leaves no room to go on. Shorten it.")
    tokens = model.generate(**batch, max_new_tokens=room, do_sample=False, pad_token_id=rows.padding.token)
    return [(text, None) for text in rows.processor.batch_decode(tokens[:, start:], skip_special_tokens=True)]
