"""Jobs for serving.py. An exported model's must not import torch."""

from hf_incremental import Predictor
from timing.job import Figures
from timing.rows import query_seconds, read


def query(model: str, rows: str) -> Figures:
    return {"query": query_seconds(Predictor(model), rows)}


def pipeline_query(model: str, rows: str) -> Figures:
    from transformers import pipeline

    return {"query": query_seconds(pipeline("text-classification", model), rows)}


def answers(model: str, known: str, unseen: str) -> Figures:
    """The best labels of the known rows, and all rows' `in_scope` outputs."""
    runtime = Predictor(model).runtime
    found = {
        name: runtime.run([{"text": text} for text in read(rows)[0]])
        for name, rows in (("known", known), ("unseen", unseen))
    }
    labels = [runtime.description.labels[row.argmax()] for row in found["known"].logits]
    scores = {name: list(map(float, outputs.in_scope)) for name, outputs in found.items()}
    return scores | {"labels": labels, "threshold": runtime.description.threshold}


def suggest(model: str, pool: str | None, count: int, test: str) -> Figures:
    predictor, (texts, labels) = Predictor(model), read(test)
    hits = [row["label"] == label for row, label in zip(predictor(texts), labels, strict=True)]
    return {"accuracy": sum(hits) / len(hits), "rows": predictor.suggest(read(pool)[0], count).rows if pool else []}
