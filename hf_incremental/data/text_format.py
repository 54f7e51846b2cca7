"""How a sentence encoder wants its texts, and how its tokenizer lays them out."""

from dataclasses import dataclass, field

from hf_incremental.types import Model


@dataclass(frozen=True)
class TextFormat:
    """It is stored in the configuration of an SSFN head, which never sees a tokenizer.

    Attributes:
        max_tokens: For one text, with its prompt and special tokens.
        tokenizer_limit: The tokenizer's own as published, which `max_tokens` overrides. A lower one is the user's.
        prompt: Goes before every text.
        prompt_ids: Its tokens, without special ones and a last space.
        unpooled: How many leading tokens are left out of the pooling.
        opening, closing: How many special tokens stand before and after a text.
        separator: The tokens between the two texts of a pair. Empty where the two cannot be told apart.
    """

    max_tokens: int | None = None
    tokenizer_limit: int | None = None
    lowercase: bool = False
    prompt: str = ""
    prompt_ids: list[int] = field(default_factory=list)
    unpooled: int = 0
    opening: int = 0
    closing: int = 0
    separator: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model) -> TextFormat:
        return cls(**getattr(model.config, "text_format", None) or {})

    def row_tokens(self, tokenizer_limit: int | None, separately: bool) -> int | None:
        """Texts that are embedded `separately` have their full length each."""
        limit = self.max_tokens
        if limit and separately:
            limit = 2 * limit - self.opening - self.closing + len(self.separator)
        is_lowered = tokenizer_limit and tokenizer_limit < (self.tokenizer_limit or 0)
        return min(filter(None, (limit, is_lowered and tokenizer_limit)), default=None)
