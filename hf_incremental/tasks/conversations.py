"""From a data set of conversations to a language model's tokens."""

import logging
from collections.abc import Callable, Iterator, Mapping

from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.padding import IGNORED
from hf_incremental.data.streams import is_stream, sample_of
from hf_incremental.errors import DataError
from hf_incremental.files.conversations import PLACE, Conversation, conversation_column, conversation_of, request_of
from hf_incremental.tasks import texts
from hf_incremental.types import DatasetLike

logger = logging.getLogger(__name__)
MAX_TOKENS = 2048
MAX_REQUESTS = 4096
Encoded = tuple[list[int], list[int], bool]
"""An example's tokens and labels, and whether it was cut."""


def column_in(dataset: DatasetLike | None, prefers_text: bool) -> str | None:
    """Some data sets have their conversations both as turns and as a "text"."""
    first = None if dataset is None else next(iter(dataset), None)
    if not isinstance(first, Mapping) or (prefers_text and "text" in first):
        return None
    return conversation_column(first)


def tokenized(
    dataset: DatasetLike, column: str, encode: Callable[[Conversation, int], Iterator[Encoded]], length: int
) -> DatasetLike:
    cut, lazy = set[int](), is_stream(dataset)
    note = f"are cut at {length:,} tokens, and the rest is not learned. See `max_length`."

    def examples(columns: texts.Columns, positions: list[int]) -> texts.Columns:
        found = []
        for position, cells in zip(positions, zip(*columns.values(), strict=True), strict=True):
            row = dict(zip(columns, cells, strict=True))
            try:
                own = list(encode(conversation_of(row, column), length))
            except DataError as error:
                raise DataError(
                    f"{row.get(PLACE) or f'The row at index {position}'}: the conversation cannot be used: {error}"
                ) from None
            if lazy and not cut and any(is_cut for *_, is_cut in own):
                logger.warning(f"Some conversations {note}")
            cut.update(position for *_, is_cut in own if is_cut)
            found += [(ids, labels) for ids, labels, _ in own if set(labels) - {IGNORED}]
        return {"input_ids": [ids for ids, _ in found], "labels": [labels for _, labels in found]}

    if_empty = f"No conversation reaches a reply within {length:,} tokens. Raise `max_length`."
    tokens = texts.mapped(dataset, examples, if_empty, with_indices=True)
    if cut and not lazy:
        logger.warning(f"{len(cut):,} conversations {note}")
    return tokens


def for_decoder(template: ChatTemplate, conversation: Conversation, length: int) -> Iterator[Encoded]:
    return ((ids[:length], labels[:length], len(ids) > length) for ids, labels in template.examples(conversation))


def for_encoder_decoder(template: ChatTemplate, conversation: Conversation, length: int) -> Iterator[Encoded]:
    """An example for each reply, whose source is all that comes before it."""
    for at in conversation.replies:
        source = template.prompt(Conversation(conversation.messages[:at], conversation.options))
        target = template.tokenizer(text_target=conversation.messages[at]["content"], verbose=False)["input_ids"]
        yield source[-length:], target[:length], max(len(source), len(target)) > length


def requests_in(dataset: DatasetLike | None, template: ChatTemplate, length: int) -> list[Conversation]:
    """A sample of unlabelled texts or conversations, without those that leave no room for a reply."""
    found, too_long = list[Conversation](), 0
    for position, item in ({} if dataset is None else sample_of(dataset, MAX_REQUESTS, 0)).items():
        try:
            request = request_of(item)
            fits = len(template.prompt(request)) < length
        except DataError as error:
            raise DataError(f"The unlabelled row at index {position} cannot be used: {error}") from None
        found, too_long = found + [request] * fits, too_long + (not fits)
    if too_long:
        logger.warning(f"{too_long:,} unlabelled requests are left out, since they have over {length:,} tokens.")
    return found
