"""What a predictor returns. All of it can be written as JSON."""

from typing import NotRequired, TypedDict


class Scored(TypedDict):
    label: str
    score: float


class Span(Scored):
    """`text` is `input[start:end]`."""

    text: str
    start: int
    end: int


class Word(TypedDict):
    word: str
    weight: float
    """How far the label's log-odds fall without the word."""


class Example(TypedDict):
    text: str | None
    """None for an image or a recording."""
    label: str | list[str]
    task: int
    similarity: float


class Prediction(TypedDict):
    label: str | list[str] | list[float] | None
    """A label, or None if there is none; a multi-label model's labels; a tagger's tags; numbers; or a text."""
    score: float | list[float] | None
    rejected: NotRequired[bool]
    """Whether the row is out of scope. Only a model with a rejection rule says."""
    truncated: NotRequired[bool]
    """Present if the text reaches the model's length limit."""
    top_k: NotRequired[list[Scored]]
    spans: NotRequired[list[Span]]
    words: NotRequired[list[Word]]
    examples: NotRequired[list[Example]]
