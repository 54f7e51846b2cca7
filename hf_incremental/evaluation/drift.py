"""How far a chat model has moved from a baseline's answers to general requests."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_incremental.backend.distributed import gathered
from hf_incremental.data import Batch, Inference, ListedInputs
from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.decoding import Transcript, decoded, divergence
from hf_incremental.data.padding import Padding
from hf_incremental.evaluation.requests import REQUESTS, TOOL_REQUESTS, TOOLS
from hf_incremental.files.conversations import Conversation

ANSWER_TOKENS = 24
# An answer has changed if its mean divergence is above this, in nats a token.
CHANGED = 0.5
# Or if it now opens with a token that has become so many times as likely. One token can turn an answer into the new
# task's reply, while the mean stays low because the model would still go on with the old answer if led to.
NEW_OPENING = 20
WORST = 3
DESCRIPTION = "Measuring drift"
TargetLogits = Callable[[nn.Module, Batch], Tensor]


class Movement(NamedTuple):
    """Of one answer. The changed ones sort last."""

    is_changed: bool
    divergence: float

    @classmethod
    def of(cls, logits: Tensor, previous: Tensor, ids: Tensor) -> Movement:
        mean = float(divergence(logits, previous, ids).mean().nan_to_num(100, 100).clamp(min=0))
        present, opening = logits[0].float().log_softmax(-1).max(-1)
        # A token that was not among the likeliest was at most as likely as the last of them.
        before = previous[0].where(ids[0] == opening, previous[0, -1]).max()
        is_new = opening != ids[0, 0] and present - before > math.log(NEW_OPENING)
        return cls(mean > CHANGED or bool(is_new), mean)


@dataclass
class Baseline:
    """A model's greedy answers, and the distributions of their tokens. It holds no reference to the model."""

    template: ChatTemplate
    requests: list[tuple[str, Conversation]]
    answers: list[Transcript]

    @classmethod
    def of(cls, inference: Inference, template: ChatTemplate) -> Baseline:
        requests = list(_requests(template))
        answers = _answers(inference, template, [one for _, one in requests])
        # A request may fill a short context.
        kept = [at for at, answer in enumerate(answers) if answer.targets]
        return cls(template, [requests[at] for at in kept], [answers[at] for at in kept])

    def drift(self, inference: Inference, target_logits: TargetLogits) -> dict[str, Any]:
        """The divergence from the baseline along its answers, and the share of them that have changed."""
        movements, kinds = self._movements(inference, target_logits), defaultdict(list)
        for (kind, _), value in zip(self.requests, movements, strict=True):
            kinds[kind].append(value)
        worst = sorted(range(len(movements)), key=movements.__getitem__, reverse=True)[:WORST]
        text = partial(self.template.tokenizer.decode, skip_special_tokens=True)
        shown = [
            {"request": self.requests[at][1].messages[-1]["content"], "kind": self.requests[at][0]}
            | {
                "divergence": movements[at].divergence,
                "before": text(self.answers[at].written()),
                "after": text(after.written()),
            }
            for at, after in zip(
                worst, _answers(inference, self.template, [self.requests[at][1] for at in worst]), strict=True
            )
        ]
        return _summary(movements) | {"kinds": {kind: _summary(own) for kind, own in kinds.items()}, "worst": shown}

    def _movements(self, inference: Inference, target_logits: TargetLogits) -> list[Movement]:
        inputs, found = ListedInputs([answer.example() for answer in self.answers], Padding()), {}

        def take(positions: Tensor, _: Batch) -> None:
            answers = [self.answers[at] for at in positions]
            logits = target_logits(inference.model, inputs.batch(positions.tolist()))
            for at, answer, own in zip(
                positions.tolist(), answers, logits.split([len(one.targets) for one in answers]), strict=True
            ):
                found[at] = Movement.of(own, *(part.to(own.device) for part in answer.distributions()))

        inference.each_batch(inputs, take, DESCRIPTION)
        found = {at: value for share in gathered(found) for at, value in share.items()}
        return [found[at] for at in range(len(inputs))]


def _summary(movements: Sequence[Movement]) -> dict[str, float]:
    changed, divergences = zip(*movements, strict=True)
    return {"requests": len(movements), "divergence": fmean(divergences), "changed": fmean(changed)}


def _requests(template: ChatTemplate) -> Iterator[tuple[str, Conversation]]:
    def asked(text: str, **options: Any) -> Conversation:
        return Conversation([{"role": "user", "content": text}], options)

    yield from ((kind, asked(text)) for kind, texts in REQUESTS.items() for text in texts)
    for mode in template.modes()[1:]:
        yield from (("thinking switch", asked(texts[0], **mode)) for texts in REQUESTS.values())
    if template.takes(tools=TOOLS):
        yield from (("tools", asked(text, tools=TOOLS)) for text in TOOL_REQUESTS)


def _answers(inference: Inference, template: ChatTemplate, requests: Sequence[Conversation]) -> list[Transcript]:
    write, groups = partial(Transcript.write, limit=ANSWER_TOKENS, ends=template.stops), defaultdict(list)
    for at, request in enumerate(requests):
        groups[str(request.options)].append(at)
    scripts = [
        [(Transcript.of(inference.model, template.prompt(requests[at])), write) for at in own]
        for own in groups.values()
    ]
    found = dict(
        zip((at for own in groups.values() for at in own), decoded(inference, scripts, DESCRIPTION), strict=True)
    )
    return [found[at] for at in range(len(requests))]
