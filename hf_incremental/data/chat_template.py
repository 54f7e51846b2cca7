"""Conversations as a model's tokens, through its own chat template."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

import torch
from jinja2 import TemplateError

from hf_incremental.data.inference import evaluating
from hf_incremental.data.padding import IGNORED
from hf_incremental.errors import DataError
from hf_incremental.files.conversations import Conversation, Message
from hf_incremental.types import Model, Processor

SLOT = "⟦slot⟧"
"""Stands for a turn's text, so that the markup around it can be cut out."""
THINK, END_THINK = "<think>", "</think>"
_GREETING = Conversation(
    [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello! How can I help you today?"}]
)
_LEAST_CHANCE = 1e-3
Options = Mapping[str, Any]
"""For `apply_chat_template`: tools, and the template's own switches."""


def has_template(tokenizer: Processor | None) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def turns(*roles: str) -> list[Message]:
    return [{"role": role, "content": SLOT} for role in roles]


@dataclass(frozen=True)
class ChatTemplate:
    """Without a template of its own, the tokenizer's model reads the turns' texts one after the other."""

    tokenizer: Processor
    stops: frozenset[int]
    """The tokens at which the model stops generating."""

    @classmethod
    def of(cls, model: Model, processor: Processor) -> ChatTemplate:
        own, tokenizer = model.generation_config.eos_token_id, getattr(processor, "tokenizer", processor)
        if has_template(processor) and not has_template(tokenizer):
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = processor.chat_template
        return cls(tokenizer, frozenset({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None}))

    def text(self, messages: Sequence[Message], options: Options, asks: bool | None = None) -> str:
        """If it `asks`, it ends with the prompt for a reply. By default it does, unless it ends with one."""
        if not has_template(self.tokenizer):
            return _plain(messages)
        asks = messages[-1]["role"] != "assistant" if asks is None else asks
        render = partial(self.tokenizer.apply_chat_template, add_generation_prompt=asks, tokenize=False, **options)
        try:
            with suppress(TypeError):
                return str(render(list(messages)))
            # DeepSeek's templates take a call's arguments as JSON text.
            return str(render(list(map(_with_json_arguments, messages))))
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(f"the model's chat template refuses it ({error}).") from None

    def ids(self, text: str) -> list[int]:
        """A template writes the special tokens itself."""
        return list(
            self.tokenizer(text, add_special_tokens=not has_template(self.tokenizer), verbose=False)["input_ids"]
        )

    def prompt(self, conversation: Conversation) -> list[int]:
        """For the last reply, whether the conversation has that yet or not."""
        messages = list(conversation.messages)
        while messages[-1]["role"] == "assistant":
            messages.pop()
        return self.ids(self.text(messages, conversation.options))

    def examples(self, conversation: Conversation) -> Iterator[tuple[list[int], list[int]]]:
        """Tokens, and as their labels the assistant's. That is one example, unless the template rewrites earlier turns,
        as those do that drop old reasoning. Each reply is then learned after what the model will see before it."""
        tokens, labels, messages, options = list[int](), list[int](), conversation.messages, conversation.options
        for at in conversation.replies:
            asked = self.text(messages[:at], options, asks=True)
            answered = _after(asked, self.text(messages[: at + 1], options), *messages[at - 1 : at + 1])
            prompt, whole = self.ids(asked), self.ids(answered)
            if whole[: len(tokens)] != tokens:
                yield tokens, labels
                labels = []
            given = max(len(labels), len(commonprefix([prompt, whole])))
            tokens = whole[:given] + self._ended(whole[given:])
            labels = labels + [IGNORED] * (given - len(labels)) + tokens[given:]
        yield tokens, labels

    def markup(self, messages: Sequence[Message], options: Options) -> list[str] | None:
        """The text around the `SLOT`s in these messages, or None if the template refuses or drops one."""
        try:
            parts = self.text(messages, options).split(SLOT)
        except DataError:
            return None
        return parts if len(parts) == 1 + str(messages).count(SLOT) else None

    def takes(self, **options: Any) -> bool:
        """Whether the template renders them."""
        return self.markup(turns("user"), options) not in (None, self.markup(turns("user"), {}))

    def modes(self) -> list[Options]:
        """Its default, and thinking switched the other way if it can be."""
        switches = (dict.fromkeys(("enable_thinking", "thinking"), on) for on in (True, False))
        return [{}, *(options for options in switches if self.takes(**options))]

    def ends_turns(self, model: Model) -> bool:
        """A base model may have been given a template that it was never trained on."""
        tokens, labels = next(self.examples(_GREETING))
        with torch.no_grad(), evaluating(model):
            logits = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False)["logits"][0]
        return bool(logits[labels.count(IGNORED) - 1 : -1].float().softmax(1)[:, tokens[-1]].max() > _LEAST_CHANCE)

    def following(self, text: str) -> list[int]:
        """The tokens that a text has after a word. At the start, some tokenizers give it a space of their own."""
        word, both = self.ids("a"), self.ids(f"a{text}")
        return both[len(commonprefix([word, both])) :]

    def split(self, text: str) -> tuple[str, str] | None:
        """Of a rendered conversation, all that comes before the user's first words, and those."""
        if not self._around_request or (end := text.find(self._around_request[-1], len(self._shared_start))) < 0:
            return None
        found = [(at + len(opener)) for opener in self._around_request[:-1] if (at := text.rfind(opener, 0, end)) >= 0]
        return (text[: max(found)], text[max(found) : end]) if found else None

    @cached_property
    def _shared_start(self) -> str:
        return commonprefix(
            [parts[0] for roles in (["user"], ["system", "user"]) if (parts := self.markup(turns(*roles), {}))]
        )

    @cached_property
    def _around_request(self) -> list[str]:
        """The texts that may come right before it, and last the one that follows it."""
        alone, answered = self.markup(turns("user"), {}), self.markup(turns("user", "assistant", "user"), {})
        if not alone:
            return []
        after_system = (self.markup(turns("system", "user"), {}) or alone)[-2]
        opener = commonprefix([alone[0][::-1], after_system[::-1]])[::-1]
        return [alone[0], opener or after_system, commonprefix([alone[1], (answered or alone)[1]])]

    def _ended(self, reply: list[int]) -> list[int]:
        """Up to its stop token, which a template may leave to the next turn, and without the line break after that."""
        ends = [at for at, token in enumerate(reply) if token in self.stops]
        if ends:
            return reply[: ends[-1] + 1]
        kept = len(reply)
        while kept and not self.tokenizer.decode(reply[kept - 1]).strip():
            kept -= 1
        is_closed = kept and reply[kept - 1] in self.tokenizer.added_tokens_decoder and has_template(self.tokenizer)
        return reply[:kept] if is_closed or not self.stops else [*reply, self.tokenizer.eos_token_id or min(self.stops)]


def _after(asked: str, answered: str, request: Message, reply: Message) -> str:
    """Some templates write a conversation otherwise once it has its reply. The model will see the form that asks."""
    own = answered[len(commonprefix([asked, answered])) :]
    if lost := next((call for call in reply.get("tool_calls", ()) if call["function"]["name"] not in own), None):
        raise DataError(f"the model's chat template leaves out its call of {lost['function']['name']!r}.")
    if answered.startswith(asked):
        return answered
    last_turn = asked[asked.rfind(request["content"].strip()) :]
    if last_turn.strip() and last_turn in answered:
        # Mistral's has the system prompt only where a reply is still to come.
        return asked + answered.rpartition(last_turn)[2]
    thought, _, answer = reply["content"].rpartition(END_THINK)
    if not answer.strip() or (at := answered.rfind(answer.strip())) < 0:
        return answered
    if is_thinking(last_turn.removeprefix(request["content"].strip())):
        thought = reply.get("reasoning_content") or reply.get("thinking") or thought.replace(THINK, "")
        return f"{asked}{thought.strip()}\n{END_THINK}\n\n{answered[at:]}"
    return answered if answered[len(answered) - len(own) : at].strip() else asked + answered[at:]


def is_thinking(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)


def _with_json_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _plain(messages: Sequence[Message]) -> str:
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        raise DataError("it has tool calls, and the model's tokenizer has no chat template to write them with.")
    # A reply that brings its own space, as completions do, follows the prompt directly.
    text = ""
    for message in messages:
        text += (
            "\n" * bool(text and not text[-1].isspace() and not message["content"][:1].isspace()) + message["content"]
        )
    return text
