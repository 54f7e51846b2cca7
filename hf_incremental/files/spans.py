"""Entities that are given as character spans, and where in their text they lie."""

import unicodedata
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import regex

from hf_incremental.files.lists import parsed
from hf_incremental.files.table import cell_text

# Scripts without spaces go character by character, so that a word's end does not give away an entity's.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[\w--[{_UNSPACED}]]+|(?![\s\ufeff\u200b])\X", regex.VERSION1)


class Span(NamedTuple):
    start: int
    end: int
    label: str
    quote: str | None = None
    """The characters that the tool says it covers."""


def spans_in(cell: Any) -> list[Span] | None:
    """None unless the cell is a list of spans, as any tool writes them."""
    if not isinstance(items := parsed(cell), list):
        return None
    spans = []
    for item in items:
        start, end, labels, quote = _parts(item)
        labels = labels if isinstance(labels, list) else [labels]
        start, end = cell_text(start), cell_text(end)
        if not (start.isdecimal() and end.isdecimal() and all(isinstance(label, str | int) for label in labels)):
            return None
        spans += [Span(int(start), int(end), str(label), quote if isinstance(quote, str) else None) for label in labels]
    return spans


def _parts(item: Any) -> tuple[Any, Any, Any, Any]:
    if isinstance(item, dict):
        label = next((item[key] for key in ("label", "labels", "entity", "type") if item.get(key) is not None), None)
        return (
            item.get("start", item.get("start_offset")),
            item.get("end", item.get("end_offset")),
            label,
            item.get("text"),
        )
    if isinstance(item, list | tuple) and len(item) == 3:
        first, second, third = item
        return (first, second, third, None) if cell_text(first).isdecimal() else (second, third, first, None)
    return None, None, None, None


def readings(text: str, spans: list[Span]) -> list[list[Span]]:
    """The spans in Python's offsets: one list, none if they do not fit the text, or more if that is unclear.

    Tools that run in a browser count an emoji as two characters, or on request any grapheme as one.
    """
    counted = [_recounted(text, spans, offsets) for offsets in _countings(text, spans)]
    fitting = [one for one in counted if one is not None]
    if len(fitting) < 2 or any(span.quote for span in spans):
        return fitting[:1]
    words = [word.span() for word in WORD.finditer(text)]
    starts, ends = {start for start, _ in words}, {end for _, end in words}
    whole = [one for one in fitting if all(span.start in starts and span.end in ends for span in one)]
    # Graphemes are seldom counted, so that reading never makes another doubtful.
    usual = [one for one in fitting if one in counted[:2]]
    likely = [one for one in whole if one in usual] or whole or usual
    return likely[:1] if all(one == likely[0] for one in likely) else likely


def _countings(text: str, spans: list[Span]) -> list[list[int] | range]:
    """For each way to count, Python's offset at each of its own."""

    def offsets(widths: Iterable[int]) -> list[int]:
        return [*(position for position, width in enumerate(widths) for _ in range(width)), len(text)]

    found: list[list[int] | range] = [range(len(text) + 1)]
    if not text.isascii():
        found.append(offsets(1 + (character > "\uffff") for character in text))
        found.append([0, *accumulate(map(len, regex.findall(r"\X", text)))])
    if "\n" in text and any(span.quote for span in spans):
        # Either the tool or the reading of its file has dropped carriage returns.
        found.append(offsets(1 + (character == "\n") for character in text))
        found.append(offsets(character != "\r" for character in text))
    return found


def _recounted(text: str, spans: list[Span], offsets: list[int] | range) -> list[Span] | None:
    if not all(0 <= span.start < span.end < len(offsets) for span in spans):
        return None
    moved = [span._replace(start=offsets[span.start], end=offsets[span.end]) for span in spans]
    return (
        moved if all(not one.quote or _bare(one.quote) == _bare(text[one.start : one.end]) for one in moved) else None
    )


def _bare(text: str) -> str:
    """Label Studio quotes a line break as a backslash and an n."""
    return "".join(unicodedata.normalize("NFC", text).replace("\\n", "").split())
