"""Classify in bfloat16, and look again in float32 at the rows whose answer the rounding could have changed."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from hf_incremental.backend.products import bfloat16_is_native
from hf_incremental.data import Batch, Inference, Inputs, SubsetInputs
from hf_incremental.data.sampling import sampled
from hf_incremental.types import Model

# The rounding error is measured on so many rows. A lead of so many times the largest is taken to be safe.
SAMPLE_ROWS, SAFETY = 16, 3.0
# Less work than this, in weights times tokens, is over in a moment anyway. An image counts as so many tokens.
LEAST_WORK, IMAGE_TOKENS = 2e11, 200


class Answers:
    """Made once for a model, and called with any number of its data sets. `judged` runs the model on a batch, and
    gives each example's prediction, its score, and its lead over any other answer."""

    def __init__(
        self, model: Model, judged: Callable[[Batch], Iterable[tuple[Any, Any, float]]], allowed: bool
    ) -> None:
        self._model, self._judged, self._allowed = model, judged, allowed and bfloat16_is_native()
        self._doubt: float | None = None

    def __call__(self, rows: Inputs, progress: str | None = None) -> list[tuple[Any, Any]]:
        """Each row's prediction and score."""
        if self._doubt is None and not self._is_worthwhile(rows):
            return [one[:2] for one in self._run(rows, False, progress)]
        try:
            found = self._run(rows, True, progress)
        except RuntimeError:
            # Some models, such as the first DeBERTa, cannot run in bfloat16.
            self._allowed, self._doubt = False, None
            return self(rows, progress)
        if self._doubt is None:
            sample = sampled(len(rows), SAMPLE_ROWS)
            pairs = zip(sample, self._run(SubsetInputs(rows, sample), False), strict=True)
            self._doubt = SAFETY * float(torch.tensor([found[at][2] - exact[2] for at, exact in pairs]).abs().max())
        # Written so that a NaN is in doubt too.
        close = [at for at, one in enumerate(found) if not one[2] > self._doubt]
        again = dict(zip(close, self._run(SubsetInputs(rows, close), False), strict=True))
        return [again.get(at, one)[:2] for at, one in enumerate(found)]

    def _is_worthwhile(self, rows: Inputs) -> bool:
        work = self._model.num_parameters() * (int(rows.lengths.sum()) or IMAGE_TOKENS * len(rows))
        return self._allowed and len(rows) >= 8 * SAMPLE_ROWS and work >= LEAST_WORK

    def _run(self, rows: Inputs, reduced_precision: bool, progress: str | None = None) -> list[Any]:
        with torch.autocast(self._model.device.type, torch.bfloat16) if reduced_precision else nullcontext():
            return Inference(self._model, shows_progress=True).map(rows, self._judged, progress)
