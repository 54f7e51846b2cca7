"""Keep what people wrote in a model card when its generated part is written anew."""

import re
from pathlib import Path

from hf_incremental.checkpoint.manifest import checksum

CARD = "README.md"
_START = "<!-- hf_incremental: each push writes this part anew, and moves lines that you changed below it. -->"
# The end lists a digest of each generated line, which tells them from edited ones.
_END = re.compile(r"^<!-- hf_incremental: end((?: [0-9a-f]{6})*) -->$", re.MULTILINE)


def local_card(folder: Path) -> str:
    """Only a card that this package began. Any other README.md in a folder is a stray file."""
    text = (folder / CARD).read_text(encoding="utf-8", errors="replace") if (folder / CARD).is_file() else ""
    return text if _END.search(text) else ""


def with_edits(generated: str, earlier: list[str]) -> str:
    """`generated`, amid the people's text of the first earlier card, and whatever the others add to that."""
    (before, after), *others = [_own_text(text) for text in earlier] or [("", "")]
    for paragraph in (part.strip() for texts in others for text in texts for part in text.split("\n\n")):
        if paragraph not in f"{before}\n\n{after}":
            after += f"\n\n{paragraph}"
    digests = "".join(f" {digest}" for digest in dict.fromkeys(map(_digest, filter(None, generated.split("\n")))))
    parts = (before, _START, generated, f"<!-- hf_incremental: end{digests} -->", after)
    return "\n\n".join(part.strip("\n") for part in parts if part.strip()) + "\n"


def _own_text(text: str) -> tuple[str, str]:
    """What stands before the generated part, and what is to follow it."""
    text = text.replace("\r\n", "\n")
    if not (end := _END.search(text)):
        return text.replace(_START, ""), ""
    before, _, inside = text[: end.start()].rpartition(_START)
    generated = set(end[1].split())
    edited = "\n".join("" if _digest(line) in generated else line for line in inside.split("\n"))
    kept = (re.sub(r"\n{3,}", "\n\n", edited), text[end.end() :])
    return before, "\n\n".join(part.strip("\n") for part in kept if part.strip())


def _digest(line: str) -> str:
    return checksum(line.strip().encode())[:6]
