"""Classify in bfloat16, and look again in float32 at the rows whose answer the rounding could have changed."""

from contextlib import nullcontext
from typing import Any

import torch

from hf_incremental.quick.products import bfloat16_is_native
from hf_incremental.rows import Batch, SomeRows, Source, for_each_row
from hf_incremental.rows.chances import sampled
from hf_incremental.tasks import RowTask

# The rounding error is measured on so many rows. A lead of so many times the largest is taken to be safe.
SAMPLE_ROWS, SAFETY = 48, 2.0
# Less work than this, in weights times tokens, is over in a moment anyway. An image counts as so many tokens.
LEAST_WORK, IMAGE_TOKENS = 2e11, 200


class RowAnswers:
    """Made once for a model, and called with any number of its data sets."""

    def __init__(self, model: Any, kind: RowTask, threshold: float | None, allowed: bool) -> None:
        self._model, self._kind, self._threshold, self._names = model, kind, threshold, kind.names(model)
        self._allowed = allowed and kind.has_labels and bfloat16_is_native()
        self._doubt: float | None = None

    def __call__(self, rows: Source, progress: str | None = None) -> list[tuple[Any, Any]]:
        """Each row's prediction and score."""
        if self._doubt is None and self._is_worthwhile(rows):
            sample = SomeRows(rows, sampled(len(rows), SAMPLE_ROWS))
            pairs = zip(self._run(sample, rough=True), self._run(sample, rough=False), strict=True)
            self._doubt = SAFETY * float(torch.tensor([rough[2] - exact[2] for rough, exact in pairs]).abs().max())
        found = self._run(rows, self._doubt is not None, progress)
        # Written so that a NaN is in doubt too.
        if self._doubt is not None and (close := [at for at, one in enumerate(found) if not one[2] > self._doubt]):
            for position, again in zip(close, self._run(SomeRows(rows, close), rough=False), strict=True):
                found[position] = again
        return [(answer, score) for answer, score, _ in found]

    def _is_worthwhile(self, rows: Source) -> bool:
        work = self._model.num_parameters() * (int(rows.lengths.sum()) or IMAGE_TOKENS * len(rows))
        return self._allowed and len(rows) >= 4 * SAMPLE_ROWS and work >= LEAST_WORK

    def _run(self, rows: Source, rough: bool, progress: str | None = None) -> list[Any]:
        with torch.autocast(self._model.device.type, torch.bfloat16) if rough else nullcontext():
            return for_each_row(self._model, rows, self._answers, progress)

    def _answers(self, batch: Batch) -> Any:
        logits = self._kind.logits(self._model, batch).float().cpu()
        answers, scores = self._kind.answers(logits, self._names, self._threshold)
        leads = self._kind.leads(logits, self._threshold).tolist()
        return zip(answers, scores or [None] * len(answers), leads, strict=True)
