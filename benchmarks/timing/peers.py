"""Jobs for the peers' environment."""

from pathlib import Path
from typing import Any

import torch

from timing.job import Figures, timed
from timing.rows import accuracy, query_seconds, read

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Scikit-learn's default of 1 is far too strong a penalty for vectors of unit length.
INVERSE_PENALTY = 100


def refit(encoder: str, rows: str, test: str, bf16: bool) -> Figures:
    """Encode all rows and fit a logistic regression. Without bfloat16, ONNX is the quickest exact backend on a CPU."""
    from sklearn.linear_model import LogisticRegression

    encode = (_image_encoder if Path(rows).is_dir() else _text_encoder)(encoder, bf16)
    (inputs, labels), (unseen, expected) = read(rows), read(test)
    with timed() as figures:
        head = LogisticRegression(C=INVERSE_PENALTY).fit(encode(inputs), labels)
    return figures | {"accuracy": accuracy(head.predict(encode(unseen)), expected)}


def _text_encoder(name: str, bf16: bool) -> Any:
    from sentence_transformers import SentenceTransformer

    options = {"model_kwargs": {"dtype": torch.bfloat16}} if bf16 else {"backend": "onnx"} if DEVICE == "cpu" else {}
    return SentenceTransformer(name, device=DEVICE, **options).encode


def _image_encoder(name: str, bf16: bool) -> Any:
    """Sentence Transformers has no plain image models, so this is Transformers' own pipeline."""
    from transformers import pipeline

    dtype = torch.bfloat16 if bf16 else torch.float32
    extract = pipeline("image-feature-extraction", name, device=DEVICE, dtype=dtype, pool=True, batch_size=16)
    return lambda files: torch.nn.functional.normalize(
        torch.cat(extract(files, return_tensors=True)).flatten(1).float()
    )


def adaptive_first(encoder: str, rows: str, output: str) -> Figures:
    from adaptive_classifier import AdaptiveClassifier

    # Only from torch does it also save an int8 encoder.
    classifier = AdaptiveClassifier(encoder, use_onnx=False)
    classifier.add_examples(*read(rows))
    classifier.save(output)
    return {}


def adaptive(model: str, rows: str, test: str, output: str, quantized: bool) -> Figures:
    """On a CPU it runs through ONNX. "ended" is after saving."""
    from adaptive_classifier import AdaptiveClassifier

    classifier = AdaptiveClassifier.load(model, prefer_quantized=quantized)
    (texts, labels), (unseen, expected) = read(rows), read(test)
    with timed() as figures:
        classifier.add_examples(texts, labels)
    with timed() as saving:
        classifier.save(output, include_onnx=False)
    answers = [best[0][0] for best in classifier.predict_batch(unseen)]
    return figures | {"ended": saving["ended"], "accuracy": accuracy(answers, expected)}


def adaptive_predict(model: str, rows: str) -> Figures:
    """Its quickest form: int8 through ONNX, on rows that are sorted by length for it."""
    from adaptive_classifier import AdaptiveClassifier

    classifier = AdaptiveClassifier.load(model, prefer_quantized=True)
    texts = sorted(read(rows)[0], key=len)
    with timed() as figures:
        classifier.predict_batch(texts, k=1, batch_size=64)
    return figures | {"query": query_seconds(lambda text: classifier.predict(text, k=1), rows)}


def adaptive_scope(model: str, known: str, unseen: str) -> Figures:
    """Its accuracy, and each row's distance from its labels. `ood_score` gives the same a row at a time."""
    from adaptive_classifier import AdaptiveClassifier

    classifier, (texts, labels) = AdaptiveClassifier.load(model, prefer_quantized=False), read(known)

    def scores(rows: list[str]) -> list[float]:
        return [-float(one) for at in range(0, len(rows), 32) for one in classifier._ood_scores(rows[at : at + 32])]

    answers = [best[0][0] for best in classifier.predict_batch(texts, k=1)]
    return {"known": scores(texts), "unseen": scores(read(unseen)[0]), "accuracy": accuracy(answers, labels)}


def adaptive_round(encoder: str, model: str, rows: str, pool: str | None, count: int, test: str) -> Figures:
    """Learn the rows, and suggest the next from `pool`."""
    from adaptive_classifier import AdaptiveClassifier

    is_first = not Path(model).exists()
    classifier = (
        AdaptiveClassifier(encoder, use_onnx=False) if is_first else AdaptiveClassifier.load(model, use_onnx=False)
    )
    classifier.add_examples(*read(rows))
    classifier.save(model, include_onnx=False)
    texts, labels = read(test)
    return {
        "accuracy": accuracy([best[0][0] for best in classifier.predict_batch(texts, k=1)], labels),
        "rows": [row for row, _ in classifier.suggest_labels(read(pool)[0], count)] if pool else [],
    }
