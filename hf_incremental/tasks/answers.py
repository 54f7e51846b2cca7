"""What a language model writes for `predict`."""

from collections.abc import Sequence

import torch

from hf_incremental.config import Decoding
from hf_incremental.data import Batch, Inference, ListedInputs
from hf_incremental.data.chat_template import ChatTemplate, has_template
from hf_incremental.data.encoding import max_tokens
from hf_incremental.data.padding import Padding
from hf_incremental.errors import DataError
from hf_incremental.files.conversations import PLACE, request_of
from hf_incremental.files.table import Item
from hf_incremental.types import Model, Processor

TEXT_TOKENS, REPLY_TOKENS = 128, 512


def answers(model: Model, tokenizer: Processor, items: Sequence[Item], decoding: Decoding) -> list[str]:
    """A conversation gets its last reply. A chat model takes a text as a request, and any other goes on with it."""
    template, is_decoder = ChatTemplate.of(model, tokenizer), not model.config.is_encoder_decoder
    chats = decoding.chat_template and has_template(tokenizer) and (not is_decoder or template.ends_turns(model))
    asks = chats or any("text" not in item for item in items)
    limit = max_tokens(model, tokenizer)

    def prompt(position: int, item: Item) -> list[int]:
        if "text" in item and not chats:
            return list(tokenizer(item["text"], truncation=bool(limit), max_length=limit)["input_ids"])
        try:
            return template.prompt(request_of(item))
        except DataError as error:
            place = item.get(PLACE) or f"Row {position}"
            raise DataError(f"{place}: the conversation cannot be used: {error}") from None

    # A decoder continues from its last position, so the padding goes before the text.
    padding = Padding(Padding.of(model, tokenizer).token, "left" if is_decoder else "right")
    inputs = ListedInputs([{"input_ids": torch.tensor(prompt(*row))} for row in enumerate(items)], padding)
    settings = decoding.for_generate() | {"pad_token_id": padding.token}
    settings |= {"eos_token_id": sorted(template.stops)} if asks and template.stops else {}

    def written(batch: Batch) -> list[str]:
        start, room = batch["input_ids"].shape[1] * is_decoder, decoding.max_new_tokens
        room = room or (REPLY_TOKENS if asks else TEXT_TOKENS)
        if positions := getattr(model.config, "max_position_embeddings", None):
            room = min(room, positions - max(start, 1))
        if room < 1:
            raise DataError(
                f"A text fills all {positions:,} positions of the model, and leaves no room to go on. Shorten it."
            )
        tokens = model.generate(**batch, max_new_tokens=room, **settings)[:, start:]
        return [
            _reply(template, row) if asks else tokenizer.decode(row, skip_special_tokens=True)
            for row in tokens.tolist()
        ]

    return Inference(model).map(inputs, written)


def _reply(template: ChatTemplate, tokens: list[int]) -> str:
    """A chat model's other special tokens mark its tool calls and reasoning, so they stay."""
    end = next((at for at, token in enumerate(tokens) if token in template.stops), None)
    hides = not has_template(template.tokenizer)
    return str(template.tokenizer.decode(tokens[:end], skip_special_tokens=hides)).strip()
