"""A decoder that predicts each next token."""

from collections.abc import Callable
from functools import partial

import transformers
from torch import Tensor
from torch.nn import functional

from hf_incremental.architecture import unwrapped
from hf_incremental.data import Batch
from hf_incremental.data.padding import IGNORED
from hf_incremental.errors import IncrementalError
from hf_incremental.strategies.pseudo_rehearsal import generation
from hf_incremental.tasks import texts
from hf_incremental.tasks.language import LanguageTask
from hf_incremental.types import Model, Outputs, Processor


class CausalLM(LanguageTask):
    name, pipeline, peft_task = "causal-lm", "text-generation", "CAUSAL_LM"
    auto_classes = ("AutoModelForCausalLM",)
    _sample = generation.continuations

    @classmethod
    def matches(cls, model: Model) -> bool:
        return unwrapped(model).can_generate()

    @classmethod
    def check_config(cls, config: transformers.PreTrainedConfig, name: str) -> None:
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            raise IncrementalError(f"{name} is an encoder, which sees the tokens ahead. Use --task masked-lm.")

    @classmethod
    def suits_file(cls, is_plain_text: bool, has_labels: Callable[[], bool]) -> bool:
        """Decoders make classifiers too."""
        return not has_labels()

    def outputs(self, model: Model, batch: Batch) -> Outputs:
        return super().outputs(partial(model, use_cache=False), batch)

    def predicted(self, labels: Tensor) -> Tensor:
        return functional.pad(labels[..., 1:], (0, 1), value=IGNORED)

    def _tokenizing(
        self, tokenizer: Processor, column: str, target: str | None, length: int, continuous: bool
    ) -> texts.Tokenizing:
        return partial(texts.pieces, tokenizer, column, True, length, continuous)
