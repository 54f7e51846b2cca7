"""A decoder that predicts each next token."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import transformers
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.architecture import unwrapped
from hf_incremental.data import Batch, Inference, packing
from hf_incremental.data.chat_template import ChatTemplate, has_template
from hf_incremental.data.padding import IGNORED
from hf_incremental.errors import IncrementalError
from hf_incremental.evaluation.drift import Baseline
from hf_incremental.state import State
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.pseudo_rehearsal import conversations as self_written
from hf_incremental.strategies.pseudo_rehearsal import generation
from hf_incremental.tasks import conversations, texts
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.chat import Chat, was_chat
from hf_incremental.tasks.language import LanguageTask
from hf_incremental.types import Collator, DatasetLike, Model, Outputs, Processor

# Adam's best rate falls with a model's width. This gives 2e-4 at 135M parameters, and 3e-5 at 7B.
RATE_BY_WIDTH, MAX_RATE, ADAPTER_RATE = 0.115, 1e-3, 5
# A batch's logits have the vocabulary's size for each of its tokens.
BATCH_TOKENS = 4096
LARGE = 10**9


class CausalLM(LanguageTask):
    name, pipeline, peft_task = "causal-lm", "text-generation", "CAUSAL_LM"
    auto_classes = ("AutoModelForCausalLM",)
    _sample = generation.continuations
    _encode_conversation = conversations.for_decoder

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

    def for_task(self, dataset: DatasetLike | None, context: TaskContext) -> TaskType:
        is_chat = context.has_old and (was_chat(context.previous) or self.chats(context.inference, context.processor))
        return ChatLM(self, context) if is_chat and has_template(context.processor) else self

    def drift_baseline(self, inference: Inference, processor: Processor) -> Baseline | None:
        if not has_template(processor):
            return None
        return Baseline.of(inference, ChatTemplate.of(self.model, processor))

    def training_defaults(
        self, dataset: DatasetLike, processor: Processor, state: State | None = None
    ) -> dict[str, float]:
        if not has_template(processor):
            return super().training_defaults(dataset, processor, state)
        config, longest = self.model.config.get_text_config(), max(len(ids) for ids in dataset["input_ids"])
        width, is_adapter = config.hidden_size, bool(getattr(self.model, "peft_config", None))
        is_large = sum(parameter.numel() for parameter in self.model.parameters()) > LARGE
        parts = next((parts for parts in (1, 2, 4) if self.batch_size / parts * longest <= BATCH_TOKENS), 8)
        return {
            "learning_rate": min(MAX_RATE, RATE_BY_WIDTH / width) * (ADAPTER_RATE if is_adapter else 1),
            "per_device_train_batch_size": self.batch_size // parts,
            "gradient_accumulation_steps": parts,
            "gradient_checkpointing": is_large,
        }

    def chats(self, inference: Inference, processor: Processor | None) -> bool:
        return has_template(processor) and ChatTemplate.of(self.model, processor).ends_turns(self.model)

    def _conversation_column(self, dataset: DatasetLike | None, processor: Processor | None) -> str | None:
        return conversations.column_in(dataset, prefers_text=not has_template(processor))

    def outputs(self, model: Model, batch: Batch) -> Outputs:
        return super().outputs(partial(model, use_cache=False), batch)

    def predicted(self, labels: Tensor) -> Tensor:
        return functional.pad(labels[..., 1:], (0, 1), value=IGNORED)

    def _tokenizing(
        self, tokenizer: Processor, column: str, target: str | None, length: int, continuous: bool
    ) -> texts.Tokenizing:
        return partial(texts.pieces, tokenizer, column, True, length, continuous)


class ChatLM(Chat, CausalLM):
    def __init__(self, plain: CausalLM, context: TaskContext) -> None:
        super().__init__(plain, context, self_written.conversations)
        # Shut-off reads the padding from a plain mask, and a compiler would start again for each shape.
        is_plain = context.config.protection(False) or context.args.torch_compile or context.args.use_liger_kernel
        self._packing = packing.Packing() if is_plain else packing.Packing.of(self.model)

    def target_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return packing.target_logits(model, self._packing(batch))

    def training_collator(self, collator: Collator) -> Collator:
        return replace(collator, finish=self._packing) if isinstance(collator, texts.Padded) else collator
