"""Plain text for language models, in rows that give the text again when they are joined."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_incremental.errors import DataError
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.table import Request, Table

SUFFIXES = [".txt", ".text", ".md"]
ROW_CHARACTERS = 4_000


def read_running_text(file: TextFile) -> Table:
    return _table(file.name, _pieces(file), [])


def read_text_folder(root: Path, paths: Sequence[Path], request: Request, notes: list[str]) -> Table:
    """The files one after another, each starting on a new line."""

    def pieces() -> Iterator[str]:
        last = "\n"
        for path in paths:
            try:
                with path.open("rb") as stream:
                    file = TextFile(str(path), stream, request.options.encoding)
                    notes.extend(file.notes)
                    gap = "" if last.endswith("\n") else "\n"
                    for last in _pieces(file):
                        yield gap + last
                        gap = ""
            except OSError as error:
                raise DataError(f"{path} cannot be read ({error}). Check its permissions.") from None

    return _table(str(root), pieces(), notes)


def _table(name: str, pieces: Iterator[str], notes: list[str]) -> Table:
    return Table(name, ["text"], enumerate(([piece] for piece in pieces), 1), notes=notes, continuous=True)


def _pieces(file: TextFile) -> Iterator[str]:
    rest = ""
    for block in file.blocks(ROW_CHARACTERS):
        rest += block
        while len(rest) > ROW_CHARACTERS:
            # An overlong line is cut before a space, which tokenizers join to the word after it.
            end = rest.rfind("\n", 0, ROW_CHARACTERS) + 1 or max(rest.rfind(" ", 0, ROW_CHARACTERS), 0)
            yield rest[: end or ROW_CHARACTERS]
            rest = rest[end or ROW_CHARACTERS :]
    if rest:
        yield rest
