"""Conversations that a chat model writes through its own template, the user's turns included."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hf_incremental.data import Inference
from hf_incremental.data.chat_template import END_THINK, SLOT, ChatTemplate, Options, is_thinking, turns
from hf_incremental.data.decoding import Script, Transcript, Writing, decoded
from hf_incremental.files.conversations import Conversation, Message
from hf_incremental.strategies.pseudo_rehearsal import prompts
from hf_incremental.strategies.pseudo_rehearsal.territory import Territory

# The odds of each source of conversations, where the template and the task offer it. Most is lost under the
# system prompt and tools that the new examples have.
ODDS = {"general": 10, "near": 4, "system": 2, "own system": 16, "tools": 4, "unlabeled": 16}
# A request ends with the first sentence that is over so many tokens long, and at twice that in any case.
REQUEST_TOKENS = (4, 16)
# A model decides how to answer in its first tokens, so most replies are short. It follows instructions in the later
# ones, so most requests for a long reply set a condition.
SHORT_REPLY, LONG_SHARE, CONDITION_SHARE = 12, 0.27, 0.7
SECOND_TURN_SHARE = 0.1
REQUEST_TEMPERATURE, REPLY_TEMPERATURE = 1.0, 0.7
OWN_SYSTEM_PROMPTS = 3
DESCRIPTION = "Generating replay data"


@dataclass(frozen=True)
class Order:
    """What a task needs written."""

    count: int
    long_reply: int
    seed: tuple[int, ...]
    new: Sequence[list[int]]
    """The tokens of some of its examples."""
    unlabeled: Sequence[Conversation]


@dataclass(frozen=True)
class _Frame:
    """The template's text around a request."""

    before: str
    after: str
    openings: Sequence[str] = prompts.OPENINGS


def conversations(inference: Inference, template: ChatTemplate, order: Order) -> list[Transcript]:
    random, writer = np.random.default_rng(order.seed), _Writer(template, order)
    sources = [name for name in ODDS if writer.frames.get(name) or (name == "unlabeled" and order.unlabeled)]
    odds, unlabeled = np.array([ODDS[name] for name in sources]), iter(random.permutation(len(order.unlabeled)))
    # A batch takes as many steps as its longest conversation.
    groups = defaultdict[tuple[str, bool], list[Script]](list)
    for own in random.spawn(order.count) if sources else ():
        source, shape = own.choice(sources, p=odds / odds.sum()), own.random()
        limits = [order.long_reply] if shape < LONG_SHARE else [SHORT_REPLY] * (1 + (shape > 1 - SECOND_TURN_SHARE))
        if source == "unlabeled" and (at := next(unlabeled, None)) is not None:
            request = order.unlabeled[int(at)]
            script = Transcript(template.prompt(request)), partial(writer.answer, request, limits[0], own)
            groups[source, False].append(script)
        elif frames := writer.frames["general" if source == "unlabeled" else source]:
            frame = frames[own.integers(len(frames))]
            limits, head = ([SHORT_REPLY], "") if source == "system" else (limits, frame.before)
            start = Transcript(template.ids(frame.before + str(own.choice(frame.openings))))
            groups[head, limits != [SHORT_REPLY]].append((start, partial(writer.talk, frame, limits, own)))
    groups["unlabeled", False].sort(key=lambda script: len(script[0].tokens))
    return [one for one in decoded(inference, list(groups.values()), DESCRIPTION) if one.targets]


def instructions(inference: Inference, template: ChatTemplate, order: Order) -> list[Transcript]:
    """The same for an encoder-decoder, which cannot go on with the user's text."""
    random = np.random.default_rng(order.seed)

    def written(sources: list[list[int]], limit: int, temperature: float) -> list[Transcript]:
        write = partial(Transcript.write, limit=limit, ends=template.stops, temperature=temperature)
        scripts = [(Transcript.of(inference.model, ids), partial(write, random=random.spawn(1)[0])) for ids in sources]
        return decoded(inference, [sorted(scripts, key=lambda script: len(script[0].source or ()))], DESCRIPTION)

    drawn = random.permutation(len(order.unlabeled))[: order.count // 2].tolist()
    given = [template.prompt(order.unlabeled[at]) for at in drawn]
    asks, subjects = int(order.count - len(given)) // 2, prompts.SUBJECTS.split(", ")
    for count, kinds, tasks in (
        (asks, prompts.QUESTIONS, prompts.ON_QUESTIONS),
        (order.count - len(given) - asks, prompts.SENTENCES, prompts.ON_SENTENCES),
    ):
        asked = [template.ids(random.choice(kinds).format(random.choice(subjects))) for _ in range(count)]
        for one in written(asked, 2 * REQUEST_TOKENS[1], REQUEST_TEMPERATURE):
            text = template.tokenizer.decode(one.written(), skip_special_tokens=True)
            given.append(template.ids(random.choice(tasks).format(text)))
    territory = Territory(order.new)
    return written([ids for ids in given if ids and ids not in territory], order.long_reply, REPLY_TEMPERATURE)


def tool_schemas() -> list[Message]:
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": purpose,
                "parameters": {
                    "type": "object",
                    "properties": {argument: {"type": "string", "description": f"The {argument}."}},
                    "required": [argument],
                },
            },
        }
        for name, purpose, argument, *_ in prompts.TOOLS
    ]


class _Writer:
    def __init__(self, template: ChatTemplate, order: Order) -> None:
        self._template, self._decode = template, template.tokenizer.decode
        new = [parts for ids in order.new if (parts := template.split(self._decode(ids)))]
        requests = [template.following(f" {request}") for _, request in new]
        self._territory, self._modes = Territory(requests), template.modes()
        general = self._frames(turns("user"))
        # Requests that begin as the new ones do, and go elsewhere, show the model where the task ends.
        beginnings = [" ".join(request.split()[: 1 + at % 3]) for at, (_, request) in enumerate(new)]
        heads = Counter(before for before, _ in new if all(before != frame.before for frame in general))
        systems = ([{"role": "system", "content": text}, *turns("user")] for text in prompts.SYSTEM_PROMPTS)
        openings = [*prompts.OPENINGS, *beginnings[: len(prompts.OPENINGS) // 3]]
        self.frames = {
            "general": general,
            "near": self._frames(turns("user"), openings=beginnings) if beginnings else [],
            "system": [frame for messages in systems for frame in self._frames(messages)],
            "own system": [
                _Frame(head, one.after, openings)
                for head, _ in heads.most_common(OWN_SYSTEM_PROMPTS)
                for one in general
            ],
            "tools": self._tool_frames() if template.takes(tools=tool_schemas()) else [],
        }
        between = template.markup(turns("user", "assistant", "user"), {})
        self._next_turn = between and template.following(between[2])
        self._special = {*template.stops, *template.tokenizer.all_special_ids} - {template.tokenizer.unk_token_id}

    def talk(
        self, frame: _Frame, limits: list[int], random: np.random.Generator, transcript: Transcript
    ) -> Writing[None]:
        """An exchange for each of the `limits` on a reply."""
        for turn, limit in enumerate(limits if self._next_turn else limits[:1]):
            if turn and self._next_turn:
                is_ended = transcript.tokens[-1] in self._template.stops
                transcript.tokens[len(transcript.tokens) - is_ended :] = self._next_turn
            if not (
                yield from self._request(
                    frame, limit > SHORT_REPLY and random.random() < CONDITION_SHARE, random, transcript
                )
            ):
                return
            yield from self._reply(limit, random, transcript)

    def answer(
        self, conversation: Conversation, limit: int, random: np.random.Generator, transcript: Transcript
    ) -> Writing[None]:
        request = next(one["content"] for one in conversation.messages if one["role"] == "user")
        if self._template.following(f" {request}") not in self._territory:
            yield from self._reply(limit, random, transcript)

    def _request(
        self, frame: _Frame, has_condition: bool, random: np.random.Generator, transcript: Transcript
    ) -> Writing[bool]:
        """Whether it is one to answer. The user's tokens are no targets."""
        tokens, targets, after = transcript.tokens, dict(transcript.targets), self._template.following(frame.after)
        start = len(tokens) if targets else len(self._template.ids(frame.before)) - 1
        ends = self._special.union([token for token in after if self._decode(token).strip()][:1])
        yield from self._sentences(int(random.integers(*REQUEST_TOKENS)), ends, random, transcript)
        request = self._decode(tokens[start:], skip_special_tokens=True).strip()
        if (is_old := self._template.following(f" {request}") not in self._territory) and has_condition:
            tokens += self._template.following(f" {random.choice(prompts.CONDITIONS)}")
            yield from self._sentences(0, ends, random, transcript)
        transcript.targets = targets
        tokens += after if is_old else []
        return is_old

    def _sentences(
        self, enough: int, ends: set[int], random: np.random.Generator, transcript: Transcript
    ) -> Writing[None]:
        for length in range(2 * REQUEST_TOKENS[1]):
            if (yield from transcript.write(1, ends, random, REQUEST_TEMPERATURE)):
                transcript.tokens.pop()
                return
            if length >= enough and self._decode(transcript.tokens[-1]).rstrip().endswith((".", "?", "!", "。", "？")):
                return

    def _reply(self, limit: int, random: np.random.Generator, transcript: Transcript) -> Writing[None]:
        write = partial(transcript.write, limit, self._template.stops, random, REPLY_TEMPERATURE)
        ended, tail = (yield from write()), self._decode(transcript.tokens[-limit - 8 :])
        if not ended and is_thinking(tail):
            # The reasoning would outlast any limit, and the answer after it needs protection too.
            transcript.tokens += self._template.following(f"\n{END_THINK}\n\n")
            yield from write()

    def _frames(
        self, messages: list[Message], options: Options | None = None, openings: Sequence[str] = prompts.OPENINGS
    ) -> list[_Frame]:
        found = (self._template.markup(messages, {**(options or {}), **mode}) for mode in [{}, *self._modes])
        return [_Frame(parts[0], parts[1], openings) for parts in found if parts]

    def _tool_frames(self) -> list[_Frame]:
        """Requests that need a tool, requests that need none, and the answer after a tool's result."""
        options = {"tools": tool_schemas()}
        frames = self._frames(turns("user"), options) * 2
        for name, _, argument, opening, value, result in prompts.TOOLS:
            call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": {argument: value}}}
            answered: list[Message] = [
                {"role": "user", "content": SLOT},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "name": name, "tool_call_id": call["id"], "content": result},
            ]
            frames += self._frames(turns("user"), options, [opening]) + self._frames(
                answered, options, [f"{opening} {value}"]
            )
        return frames
