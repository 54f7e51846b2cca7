"""Keep users' text from controlling a terminal, or reordering the text around it."""

import re

# Control characters, line separators, marks of direction, and halves of surrogate pairs, which no encoding takes.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With such characters spelled as in Python."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
