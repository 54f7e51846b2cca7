"""An encoder-decoder that answers a source with a target."""

from collections.abc import Callable, Iterator
from functools import partial

import transformers

from hf_incremental.architecture import unwrapped
from hf_incremental.data import Batch, Inference
from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.decoding import Transcript, decoded
from hf_incremental.data.padding import IGNORED
from hf_incremental.evaluation.drift import Baseline
from hf_incremental.files.conversations import TURNS
from hf_incremental.state import State
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.pseudo_rehearsal import generation
from hf_incremental.strategies.pseudo_rehearsal.conversations import instructions
from hf_incremental.tasks import conversations, texts
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.chat import Chat, was_chat
from hf_incremental.tasks.language import LanguageTask
from hf_incremental.types import Collator, DatasetLike, Model, Outputs, Processor


class Seq2Seq(LanguageTask):
    name, peft_task = "seq2seq", "SEQ_2_SEQ_LM"
    auto_classes = ("AutoModelForSeq2SeqLM",)
    file_target = "text_to_text"
    targets_follow_tokens = False
    # Fewer steps are too few to learn a new form of answer.
    min_steps, epoch_range = 60, (2, 3)
    _sample = generation.answers
    _encode_conversation = conversations.for_encoder_decoder

    @classmethod
    def matches(cls, model: Model) -> bool:
        return unwrapped(model).can_generate() and model.config.is_encoder_decoder

    @classmethod
    def suits_file(cls, is_plain_text: bool, has_labels: Callable[[], bool]) -> bool:
        return True

    def for_task(self, dataset: DatasetLike | None, context: TaskContext) -> TaskType:
        if not (context.has_old and self.model.main_input_name == "input_ids" and context.processor is not None):
            return self
        has_turns = self._conversation_column(dataset, context.processor) in TURNS
        is_chat = (
            has_turns
            or was_chat(context.previous)
            or context.unlabeled is not None
            or self.chats(context.inference, context.processor)
        )
        return InstructedSeq2Seq(self, context, instructions) if is_chat else self

    def training_defaults(
        self, dataset: DatasetLike, processor: Processor, state: State | None = None
    ) -> dict[str, float]:
        """One that follows instructions has more to lose."""
        if was_chat(state) or self.chats(Inference(self.model), processor):
            return {"num_train_epochs": self.epoch_range[0]}
        return super().training_defaults(dataset, processor, state)

    def chats(self, inference: Inference, processor: Processor | None) -> bool:
        """Nothing in its configuration says so. A model that translates or summarises would repeat the question."""
        if self.model.main_input_name != "input_ids":
            return False
        template = ChatTemplate.of(self.model, processor)
        question = Transcript.of(self.model, template.ids("Answer yes or no. Is fire hot?"))
        write = partial(Transcript.write, limit=4, ends=template.stops)
        answer = decoded(inference, [[(question, write)]], None)[0].written()
        return template.tokenizer.decode(answer, skip_special_tokens=True).strip(" .").lower() in ("yes", "no")

    def drift_baseline(self, inference: Inference, processor: Processor) -> Baseline | None:
        if self.model.main_input_name != "input_ids":
            return None
        return Baseline.of(inference, ChatTemplate.of(self.model, processor))

    def _conversation_column(self, dataset: DatasetLike | None, processor: Processor | None) -> str | None:
        return conversations.column_in(dataset, prefers_text=True)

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


class InstructedSeq2Seq(Chat, Seq2Seq):
    pass
