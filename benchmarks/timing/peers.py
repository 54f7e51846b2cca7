"""Jobs for the peers' environment."""

from pathlib import Path
from typing import Any

import torch

from timing.job import Figures, timed
from timing.rows import accuracy, read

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
