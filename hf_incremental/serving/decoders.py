"""From a model's outputs to predictions. A task type names the decoder that reads its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from hf_incremental.config import Decoding
from hf_incremental.files.table import Item
from hf_incremental.serving.explanation import important_words, nearest_examples
from hf_incremental.serving.prediction import Prediction, Scored
from hf_incremental.serving.runtime import Array, Outputs, Runtime
from hf_incremental.serving.words import located_words, spans_of, word_logits
from hf_incremental.tags import OUTSIDE


@dataclass(frozen=True)
class Options:
    threshold: float | None = None
    top_k: int | None = None
    spans: bool = False
    explain: bool = False
    decoding: Decoding = field(default_factory=Decoding)


class Decoder(ABC):
    reads_words: ClassVar[bool] = False
    offers: ClassVar[tuple[str, ...]] = ()
    """Of "top_k", "spans", "explain", "suggest", "calibrate" and "decoding"."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.labels = runtime, runtime.description.labels

    @abstractmethod
    def predict(self, items: Sequence[Item], options: Options) -> list[Prediction]: ...

    def same_answers(self, first: Prediction, second: Prediction) -> list[bool]:
        """For each answer in a prediction that can be right or wrong."""
        return []


class Classifier(Decoder):
    offers: ClassVar[tuple[str, ...]] = ("top_k", "explain", "suggest")

    @abstractmethod
    def scores(self, logits: Array) -> Array:
        """Each label's probability."""

    @abstractmethod
    def log_odds(self, logits: Array, label: int) -> Array:
        """Of one label, for each row."""

    @abstractmethod
    def margins(self, logits: Array) -> Array:
        """How far each row's probabilities are from giving another answer."""

    @abstractmethod
    def _answers(self, scores: Array, threshold: float | None) -> list[Prediction]: ...

    def same_answers(self, first: Prediction, second: Prediction) -> list[bool]:
        ours, theirs = (sorted(map(str, np.ravel(one["label"] or []))) for one in (first, second))
        return [ours == theirs]

    def rejected(self, outputs: Outputs) -> list[bool]:
        limit = self.runtime.description.threshold
        return [False] * len(outputs.logits) if limit is None else [float(one) < limit for one in outputs.in_scope]

    def predict(self, items: Sequence[Item], options: Options) -> list[Prediction]:
        outputs = self.runtime.run(items)
        scores = self.scores(np.array(outputs.logits))
        found = _noting_cuts(self._answers(scores, options.threshold), outputs)
        if self.runtime.description.threshold is not None:
            for row, rejected in zip(found, self.rejected(outputs), strict=True):
                row.update({"label": None if rejected else row["label"], "rejected": rejected})
        if options.top_k:
            for row, values, ids in zip(found, scores, _ranked(scores)[:, : options.top_k].tolist(), strict=True):
                row["top_k"] = [Scored(label=self.labels[id], score=float(values[id])) for id in ids]
        if options.explain:
            examples = nearest_examples(self.runtime.stored_examples(), np.array(outputs.features))
            for row, item, logits, nearest in zip(found, items, outputs.logits, examples, strict=True):
                row["words"] = important_words(self.runtime, item, int(logits.argmax()), self.log_odds)
                row["examples"] = nearest
        return found


class Softmax(Classifier):
    offers = (*Classifier.offers, "calibrate")

    def scores(self, logits: Array) -> Array:
        return _softmax(logits)

    def log_odds(self, logits: Array, label: int) -> Array:
        others = np.delete(logits, label, 1)
        return logits[:, label] - (np.logaddexp.reduce(others, 1) if others.size else 0)

    def margins(self, logits: Array) -> Array:
        best = np.sort(_softmax(logits))[:, -2:]
        return best[:, -1] - best[:, 0]

    def _answers(self, scores: Array, threshold: float | None) -> list[Prediction]:
        pairs = zip(scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
        return [{"label": self.labels[id] if best >= (threshold or 0) else None, "score": best} for id, best in pairs]


class Sigmoid(Classifier):
    def scores(self, logits: Array) -> Array:
        return np.exp(-np.logaddexp(0, -logits))

    def log_odds(self, logits: Array, label: int) -> Array:
        return logits[:, label]

    def margins(self, logits: Array) -> Array:
        return np.abs(2 * self.scores(logits) - 1).min(1)

    def _answers(self, scores: Array, threshold: float | None) -> list[Prediction]:
        counts = (scores >= (0.5 if threshold is None else threshold)).sum(1)
        return [
            {"label": [self.labels[id] for id in ids[:count]], "score": values[ids[:count]].tolist()}
            for values, ids, count in zip(scores, _ranked(scores), counts, strict=True)
        ]


class Numbers(Decoder):
    def predict(self, items: Sequence[Item], options: Options) -> list[Prediction]:
        outputs = self.runtime.run(items)
        return _noting_cuts([{"label": row.tolist(), "score": None} for row in outputs.logits], outputs)


class Tags(Decoder):
    reads_words, offers = True, ("spans",)

    def same_answers(self, first: Prediction, second: Prediction) -> list[bool]:
        return (np.array(first["label"]) == np.array(second["label"])).tolist()

    def predict(self, items: Sequence[Item], options: Options) -> list[Prediction]:
        located = [located_words(item, options.spans) for item in items]
        found: list[Prediction] = []
        for words, logits in zip(located, word_logits(self.runtime, [one.words for one in located]), strict=True):
            # A word without tokens is outside any entity.
            tags, scores = [OUTSIDE[0]] * len(words.words), [1.0] * len(words.words)
            for at, values in zip(logits, _softmax(np.array([*logits.values()])) if logits else (), strict=True):
                scores[at] = float(values.max())
                if scores[at] >= (options.threshold or 0):
                    tags[at] = self.labels[values.argmax()]
            if options.spans:
                spans = spans_of(words, tags, scores)
                tags, scores = [one["label"] for one in spans], [one["score"] for one in spans]
                found.append({"label": tags, "score": scores, "spans": spans})
            else:
                found.append({"label": tags, "score": scores})
        return found


class Text(Decoder):
    offers = ("top_k", "decoding")

    def predict(self, items: Sequence[Item], options: Options) -> list[Prediction]:
        return [{"label": text, "score": None} for text in self.runtime.generate(items, options.decoding)]


DECODERS: dict[str, type[Decoder]] = {
    "softmax": Softmax,
    "sigmoid": Sigmoid,
    "numbers": Numbers,
    "tags": Tags,
    "text": Text,
}


def _softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _ranked(scores: Array) -> np.ndarray:
    return np.argsort(-scores, kind="stable")


def _noting_cuts(found: list[Prediction], outputs: Outputs) -> list[Prediction]:
    for at in np.flatnonzero(outputs.truncated):
        found[at]["truncated"] = True
    return found
