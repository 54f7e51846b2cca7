"""Turn a file's bytes into text."""

import io
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO

import chardet

from hf_incremental.errors import DataError
from hf_incremental.files.table import MAX_WHOLE_BYTES, check_fits_in_memory

ENCODING_SAMPLE_BYTES = 4_000_000
# Left to choose among all code pages, a detector takes short Western texts for Baltic or Central European ones.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


class TextFile:
    """A seekable byte stream, decoded, that can be read from its start many times."""

    def __init__(self, name: str, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        encoding = (
            encoding
            or chardet.detect(
                stream.read(ENCODING_SAMPLE_BYTES),
                max_bytes=ENCODING_SAMPLE_BYTES,
                include_encodings=ENCODINGS,
                compat_names=False,
            )["encoding"]
        )
        self.size = stream.seek(0, io.SEEK_END)
        # An ASCII sample says nothing about the rest of the file.
        self.encoding = encoding if encoding and encoding != "ascii" else "utf-8"
        try:
            self._text = io.TextIOWrapper(stream, self.encoding, newline=None)
        except LookupError:
            raise DataError(f"{name}: unknown --encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None

    @property
    def notes(self) -> list[str]:
        if self.encoding.lower().startswith("utf"):
            return []
        return [f"{self.name}: not Unicode, read as {self.encoding}. --encoding sets another encoding."]

    def lines(self) -> Iterator[str]:
        return self._read(lambda: self._text.readline(MAX_WHOLE_BYTES + 1))

    def blocks(self, characters: int) -> Iterator[str]:
        return self._read(lambda: self._text.read(characters))

    def first_lines(self) -> list[str]:
        """The first two lines that are not blank, padded with empty ones."""
        return [*islice(filter(None, map(str.strip, self.lines())), 2), "", ""][:2]

    def _read(self, next_part: Callable[[], str]) -> Iterator[str]:
        self._text.seek(0)
        lines = 0
        try:
            for position, part in enumerate(iter(next_part, "")):
                check_fits_in_memory(self.name, len(part), "a line")
                yield part if position else part.removeprefix("\ufeff")
                lines += part.count("\n")
        except UnicodeError as error:
            raise DataError(
                f"{self.name}, after line {lines}: not {self.encoding} text ({error}). "
                "Name its encoding with --encoding, such as --encoding cp1252."
            ) from None
