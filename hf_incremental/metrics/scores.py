"""A model's answers on rows."""

from typing import Any

import torch

from hf_incremental.rows import Rows, sweep
from hf_incremental.rows.labels import model_labels
from hf_incremental.tasks import task_type


@torch.no_grad()
def answers_of(
    model: Any, rows: Rows, threshold: float | None = None, progress: str | None = None
) -> tuple[list[Any], list[Any]]:
    """Each row's prediction and score, in the rows' order."""
    kind, names = task_type(model), model_labels(model)
    answers: list[Any] = [None] * len(rows)
    scores: list[Any] = [None] * len(rows)
    for positions, batch in sweep(model, rows, progress=progress):
        found, sure = kind.answers(model(**batch)["logits"].float().cpu(), names, threshold)
        for index, position in enumerate(positions.tolist()):
            answers[position], scores[position] = found[index], sure and sure[index]
    return answers, scores
