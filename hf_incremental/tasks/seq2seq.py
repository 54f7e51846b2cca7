"""An encoder-decoder that answers a source with a target."""

from collections.abc import Callable, Iterator
from functools import partial

import transformers

from hf_incremental.architecture import unwrapped
from hf_incremental.data import Batch
from hf_incremental.data.padding import IGNORED
from hf_incremental.strategies.pseudo_rehearsal import generation
from hf_incremental.tasks import texts
from hf_incremental.tasks.language import LanguageTask
from hf_incremental.types import Collator, Model, Outputs, Processor


class Seq2Seq(LanguageTask):
    name, peft_task = "seq2seq", "SEQ_2_SEQ_LM"
    auto_classes = ("AutoModelForSeq2SeqLM",)
    file_target = "text_to_text"
    targets_follow_tokens = False
    _sample = generation.answers

    @classmethod
    def matches(cls, model: Model) -> bool:
        return unwrapped(model).can_generate() and model.config.is_encoder_decoder

    @classmethod
    def suits_file(cls, is_plain_text: bool, has_labels: Callable[[], bool]) -> bool:
        return True

    def outputs(self, model: Model, batch: Batch) -> Outputs:
        # The decoder's inputs are made from the labels.
        return model(**batch, use_cache=False)

    def _tokenizing(
        self, tokenizer: Processor, column: str, target: str | None, length: int, continuous: bool
    ) -> texts.Tokenizing:
        return partial(texts.pairs, tokenizer, column, target, length)

    def _collator(self, tokenizer: Processor | None) -> Collator:
        return transformers.DataCollatorForSeq2Seq(texts.required(tokenizer), self.model)

    def _unpacked(self, row: Batch) -> Iterator[Batch]:
        targets, _ = row.pop("labels"), row.pop("position_ids", None)
        yield (texts.without_padding(row) if "input_ids" in row else row) | {"labels": targets[targets != IGNORED]}
