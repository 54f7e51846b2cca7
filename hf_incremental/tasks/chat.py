"""Language models that answer requests. Their checkpoints have the task type of any other, but they are kept by
conversations that they write, and measured by the drift of their answers."""

from collections.abc import Callable

from hf_incremental.config import IncrementalConfig
from hf_incremental.data import Inference
from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.decoding import Transcript
from hf_incremental.data.encoding import max_tokens
from hf_incremental.data.examples import Examples
from hf_incremental.errors import IncrementalError
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.language import TokenDistillation
from hf_incremental.strategies.drift.strategy import DriftMeasure
from hf_incremental.strategies.fisher.strategy import FisherOfConversations
from hf_incremental.strategies.pseudo_rehearsal.conversations import Order
from hf_incremental.strategies.pseudo_rehearsal.strategy import LONG_REPLY, ConversationReplay
from hf_incremental.strategies.replay.selection import RandomRows
from hf_incremental.strategies.replay.strategy import SampleReplay
from hf_incremental.tasks import conversations
from hf_incremental.tasks.language import FIRST_STRENGTH, FISHER_TOKENS, LanguageTask
from hf_incremental.types import DatasetLike

Writer = Callable[[Inference, ChatTemplate, Order], list[Transcript]]
# An adapter drifts a third as far as all the weights do, and learns less beside the same distillation.
ADAPTER_STRENGTH = 1 / 3


def was_chat(state: State | None) -> bool:
    return state is not None and any("drift" in task for task in state.tasks)


class Chat(LanguageTask):
    """List it before the language model's own task type."""

    # The conversations do the protecting.
    protects_weights = False

    def __init__(self, plain: LanguageTask, context: TaskContext, write: Writer) -> None:
        super().__init__(plain.model, plain.collator, plain.keep_columns)
        self.max_length, self._template = plain.max_length, ChatTemplate.of(plain.model, context.processor)
        room = min(max_tokens(self.model, context.processor) or conversations.MAX_TOKENS, conversations.MAX_TOKENS)
        requests = conversations.requests_in(context.unlabeled, self._template, room - LONG_REPLY[0])
        self._replay = ConversationReplay(lambda inference, order: write(inference, self._template, order), requests)

    def strategies(self, config: IncrementalConfig) -> list[Strategy]:
        fisher = FisherOfConversations(self._replay.examples, FISHER_TOKENS)
        strength = ADAPTER_STRENGTH if getattr(self.model, "peft_config", None) else 1.0
        return [
            self._replay,
            # Choosing by features would take a pass over the examples, for a tenth of the task's time.
            SampleReplay(default=RandomRows),
            DriftMeasure(self._template, self.target_logits),
            fisher,
            *self.regularisers(config, fisher, FIRST_STRENGTH),
            TokenDistillation(self.predicted, self.target_logits, self._replay.conversations, strength),
        ]

    def old_examples(self, dataset: DatasetLike | None, context: TaskContext) -> Examples:
        if context.unlabeled is not None:
            raise IncrementalError("A chat model stores no unlabelled requests. Give them to each task instead.")
        return self._listed([], context.processor) if dataset is None else self.training_examples(dataset, context)
