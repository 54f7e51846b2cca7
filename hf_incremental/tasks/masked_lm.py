"""An encoder that fills in masked tokens."""

from collections.abc import Callable

import transformers

from hf_incremental.architecture import is_a
from hf_incremental.strategies.pseudo_rehearsal import generation
from hf_incremental.tasks import texts
from hf_incremental.tasks.language import LanguageTask
from hf_incremental.types import Collator, Model, Processor


class MaskedLM(LanguageTask):
    name, pipeline = "masked-lm", "fill-mask"
    auto_classes = ("AutoModelForMaskedLM",)
    _sample = generation.filled_masks
    # A short text may draw no mask.
    _collations = 20
    decoder = None

    @classmethod
    def matches(cls, model: Model) -> bool:
        return is_a(model, "ForMaskedLM")

    @classmethod
    def suits_file(cls, is_plain_text: bool, has_labels: Callable[[], bool]) -> bool:
        """Most pretrained encoders are saved as one."""
        return is_plain_text and not has_labels()

    def _collator(self, tokenizer: Processor | None) -> Collator:
        if self.collator and getattr(self.collator, "mlm", False):
            return self.collator
        return transformers.DataCollatorForLanguageModeling(texts.required(tokenizer))
