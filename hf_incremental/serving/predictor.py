"""Predict with an exported folder or a checkpoint."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from hf_incremental.config import Decoding, check_range
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files.conversations import conversation_column
from hf_incremental.files.table import Item, cell_text
from hf_incremental.serving.decoders import DECODERS, Classifier, Decoder, Options, Text
from hf_incremental.serving.folder import is_export
from hf_incremental.serving.prediction import Prediction
from hf_incremental.serving.runtime import Runtime

if TYPE_CHECKING:
    from hf_incremental.serving.suggestion import Suggestions

type Input = str | Sequence[str] | os.PathLike[str] | bytes | Image.Image | Mapping[str, object]
# Bounds the memory that tokens and features take.
CHUNK_ROWS = 2048


class Predictor:
    """A model that is ready to answer. One may be shared by any number of threads.

    Args:
        model: A folder that `hf-incremental export` wrote, which loads without torch or Transformers. Or any
            checkpoint, as a folder or a Hub id with an optional "@revision".
        base_model: An adapter's base model, in place of the one that it names.
        threads: The cores that an exported model may use. By default, all.

    Attributes:
        labels: The names of the model's outputs.

    Example:
        >>> Predictor("served")(["I lost my card"])
        [{'label': 'lost_or_stolen_card', 'score': 0.98}]
    """

    def __init__(
        self, model: str | os.PathLike[str], *, base_model: str | None = None, threads: int | None = None
    ) -> None:
        if threads is not None:
            check_range("threads", threads, Integral, 1)
        self.runtime = open_runtime(os.fspath(model), base_model, threads)
        self.labels = list(self.runtime.description.labels)

    def __call__(
        self,
        inputs: Input | Iterable[Input],
        *,
        threshold: float | None = None,
        top_k: int | None = None,
        spans: bool = False,
        explain: bool = False,
        **decoding: Any,
    ) -> list[Prediction]:
        """Predict any number of rows. They are sorted by length and batched here.

        Args:
            inputs: Texts, or pairs of texts; for a tagger, texts or lists of words; images or recordings, as paths or
                a file's bytes; or Pillow images.
            threshold: No label is predicted whose probability is below this.
            top_k: Also give so many of a classifier's likeliest labels, as "top_k".
            spans: Give a tagger's entities as "spans", in place of a tag for each word.
            explain: Also give the "words" that a classifier's best label rests on, and its nearest stored "examples".
            **decoding: For a language model: `max_new_tokens`, `temperature`, `top_p`, `num_beams`,
                `repetition_penalty` and `chat_template`. It takes conversations too, and samples among the `top_k`.

        Returns:
            A dictionary for each row, in order, with its "label" and "score". A rejected row's label is None, and a
            blank text has neither.

        Example:
            >>> predictor(["Sarah joined Vodafone."], spans=True)[0]["spans"][0]
            {'text': 'Sarah', 'label': 'PER', 'start': 0, 'end': 5, 'score': 0.99}
        """
        if threshold is not None:
            check_range("threshold", threshold, Real, 0, 1)
        settings = Decoding(top_k=top_k, **decoding)
        wanted = {"top_k": top_k, "spans": spans, "explain": explain, "decoding": settings != Decoding(top_k=top_k)}
        decoder = decoder_of(self.runtime, *(name for name in wanted if wanted[name]))
        size, items = self._items(inputs, decoder)
        rows, options, found = list(items), Options(threshold, top_k, spans, explain, settings), dict[int, Prediction]()
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk = rows[start : start + CHUNK_ROWS]
            found.update(zip(chunk, decoder.predict([items[row] for row in chunk], options), strict=True))
        return [found.get(row) or {"label": None, "score": None} for row in range(size)]

    def suggest(self, inputs: Iterable[Input], count: int) -> "Suggestions":  # noqa: UP037
        """Choose the rows that a classifier would learn most from, and group those that it rejects.

        Args:
            inputs: Rows without labels.
            count: How many can be labelled.

        Returns:
            The positions of those `rows`, and the `groups` of rejected rows that may deserve a new label.

        Example:
            >>> to_label = [texts[row] for row in predictor.suggest(texts, 50).rows]
        """
        # scikit-learn takes longer to import than an exported model to load.
        from hf_incremental.serving.suggestion import Suggestions, suggest

        check_range("count", count, Integral, 1)
        decoder = decoder_of(self.runtime, "suggest")
        assert isinstance(decoder, Classifier)
        items = self._items(inputs, decoder)[1]
        found, rows = suggest(decoder, list(items.values()), count), list(items)
        groups = {name: [rows[at] for at in group] for name, group in found.groups.items()}
        return Suggestions([rows[at] for at in found.rows], groups)

    def _items(self, inputs: Input | Iterable[Input], decoder: Decoder) -> tuple[int, dict[int, Item]]:
        """The number of rows, and those that are not blank."""
        is_one = isinstance(inputs, str | os.PathLike | bytes | Mapping) or not isinstance(inputs, Iterable)
        is_one |= isinstance(decoder, Text) and _is_conversation(inputs)
        values: list[object] = [inputs] if is_one else list(inputs)  # type: ignore[arg-type]
        items = {row: item for row, value in enumerate(values) if (item := self._item(row, value, decoder))}
        if len({"text_pair" in item for item in items.values()}) > 1:
            raise DataError("Some rows are pairs of texts, and others are not. Give them in separate calls.")
        return len(values), items

    def _item(self, row: int, value: object, decoder: Decoder) -> Item | None:
        modality = self.runtime.description.modality
        if isinstance(decoder, Text) and _is_conversation(value):
            return dict(value) if isinstance(value, Mapping) else {"messages": value}
        if isinstance(value, Mapping):
            # A row as `files` reads it.
            keys = [key for key in (modality, "tokens") if key in value][:1]
            if not keys:
                raise DataError(f"Row {row} holds {', '.join(map(str, value))}, and this model takes {modality}.")
            value = (value[modality], value["text_pair"]) if "text_pair" in value else value[keys[0]]
        if modality != "text":
            if isinstance(value, str | os.PathLike | bytes):
                return {modality: {"bytes": value} if isinstance(value, bytes) else {"path": os.fspath(value)}}
            if isinstance(value, Mapping) or (modality == "image" and isinstance(value, Image.Image)):
                return {modality: value}
        else:
            parts = list(value) if isinstance(value, list | tuple) else [value]
            takes_words = decoder.reads_words and not isinstance(value, str)
            if all(isinstance(text, str) for text in parts) and (takes_words or len(parts) <= 2):
                texts = list(map(cell_text, parts))
                if not (texts if takes_words else "".join(texts).strip()):
                    return None
                if isinstance(decoder, Classifier):
                    texts = [unicodedata.normalize("NFC", text.strip()) for text in texts]
                return {"tokens": texts} if takes_words else dict(zip(("text", "text_pair"), texts, strict=False))
        raise DataError(f"Row {row} is {value!r:.60}, and this model takes {modality}.")


def _is_conversation(value: object) -> bool:
    if isinstance(value, Mapping):
        return bool(conversation_column(value, needs_reply=False))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def open_runtime(name: str, base_model: str | None = None, threads: int | None = None) -> Runtime:
    if is_export(name):
        from hf_incremental.serving.onnx_runtime import OnnxRuntime

        return OnnxRuntime(Path(name), threads)
    from hf_incremental.checkpoint.publish import settled
    from hf_incremental.serving.torch_runtime import TorchRuntime

    return settled(name, lambda: TorchRuntime(name, base_model))


def decoder_of(runtime: Runtime, *needs: str) -> Decoder:
    """One that offers all that is needed."""
    task, name = runtime.description.task, runtime.description.decoder
    if name not in DECODERS:
        raise IncrementalError(f"A {task} model predicts nothing for a whole row. Use `evaluate` to score it.")
    for need in needs:
        if need not in DECODERS[name].offers:
            suited = {"spans": "taggers", "decoding": "language models", "calibrate": "single-label classifiers"}.get(
                need, "classifiers"
            )
            raise IncrementalError(f"`{need}` is for {suited}, and this is a {task} model.")
    return DECODERS[name](runtime)
