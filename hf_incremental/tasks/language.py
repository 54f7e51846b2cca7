"""Causal and masked language models, and sequence-to-sequence. Their labels are tokens, and part of each row."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from hf_incremental.data import Batch
from hf_incremental.data.padding import IGNORED
from hf_incremental.files.table import Target
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.tokens import token_losses


class LanguageTask(TaskType):
    file_target: Target = "text"
    figure = "loss"
    is_language = True
    has_labels = False

    def names(self, model: Any) -> list[str]:
        return []

    def targets(self, rows: Any, names: Sequence[str]) -> list[Any]:
        return [()] * len(rows)

    def tensor(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Tensor:
        return batch["labels"]

    def predicted(self, labels: Tensor) -> Tensor:
        """The token that the logits at each position are to predict."""
        return labels

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return token_losses(logits, self.predicted(labels))

    def outcomes(self, logits: Tensor, batch: Batch, names: Sequence[str]) -> list[Any]:
        tokens = (self.predicted(batch["labels"]) != IGNORED).sum(1)
        return list(zip(self.losses(logits, batch["labels"]).tolist(), tokens.tolist(), strict=True))

    def measure(
        self, outcomes: Sequence[Any], targets: Sequence[Any], old: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """The loss is in nats for each predicted token."""
        tokens = sum(count for _, count in outcomes)
        loss = math.fsum(mean * count for mean, count in outcomes) / max(1, tokens)
        return {"loss": loss, "rows": len(outcomes), "tokens": tokens}


class CausalLM(LanguageTask):
    flag = "causal-lm"
    auto_class = "AutoModelForCausalLM"

    def logits(self, model: Any, batch: Batch) -> Tensor:
        return super().logits(partial(model, use_cache=False), batch)

    def predicted(self, labels: Tensor) -> Tensor:
        return functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


class MaskedLM(LanguageTask):
    flag = "masked-lm"
    auto_class = "AutoModelForMaskedLM"


class Seq2Seq(LanguageTask):
    flag = "seq2seq"
    file_target = "text_to_text"
    auto_class = "AutoModelForSeq2SeqLM"

    def logits(self, model: Any, batch: Batch) -> Tensor:
        # The decoder's inputs are made from the labels.
        return model(**batch, use_cache=False)["logits"]
