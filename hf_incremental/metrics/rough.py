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
            self._doubt = self._measured_doubt(SomeRows(rows, sampled(len(rows), SAMPLE_ROWS)))
            self._allowed = self._doubt is not None
        found = self._run(rows, self._doubt is not None, progress)
        # Written so that a NaN is in doubt too.
        if self._doubt is not None and (close := [at for at, one in enumerate(found) if not one[2] > self._doubt]):
            for position, again in zip(close, self._run(SomeRows(rows, close), rough=False), strict=True):
                found[position] = again
        return [(answer, score) for answer, score, _ in found]

    def _measured_doubt(self, sample: Source) -> float | None:
        """The lead that is safe, or None for a model that cannot run in bfloat16, as the first DeBERTa cannot."""
        exact = torch.tensor([lead for *_, lead in self._run(sample, rough=False)])
        try:
            rough = torch.tensor([lead for *_, lead in self._run(sample, rough=True)])
        except RuntimeError:
            return None
        return SAFETY * float((rough - exact).abs().max())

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
