"""Turn texts with spans into words with tags."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from hf_incremental.errors import DataError
from hf_incremental.files.lists import parsed
from hf_incremental.files.roles import TEXT, WORDS
from hf_incremental.files.spans import WORD, Span, readings, spans_in
from hf_incremental.files.table import Row, Table, cell_text, is_empty, text_in


def tag_spans(table: Table, words: int, target: int, known: Sequence[str]) -> None:
    """If the `target` column holds spans, put tags in it, and the text's words in the column `words`."""
    values = [parsed(cells[target]) for _, cells in table.ahead() if not is_empty(cells[target])]
    # Tags are never nested, and a list of them is never empty.
    first: object = next((value for value in values if value != []), [] if values else None)
    if not (isinstance(first, list) and all(isinstance(item, dict | list | tuple) for item in first)):
        return
    # Offsets count characters of the text, also where the tool lists its tokens beside it.
    beside = TEXT.matches(table.columns, None) if WORDS.matches([table.columns[words]], None) else []
    source, prefixes = (beside or [words])[0], _scheme(known)

    def tagged(rows: Iterable[Row]) -> Iterator[Row]:
        for number, cells in rows:
            text = text_in(cells[source], table.name, number, "text")
            cells[words] = text
            if text.strip() and not is_empty(cells[target]):
                if (spans := _located(table, number, text, cells[target])) is None:
                    continue
                cells[words], cells[target] = _words_and_tags(table, number, text, spans, prefixes)
            yield number, cells

    table.rows, table.declares_labels = tagged(table.filled_rows()), True


def _scheme(known: Sequence[str]) -> list[str]:
    """The model's prefixes for an entity's only, first, inner and last word."""
    used = {label[:2] for label in known}
    for scheme in ("SBIE", "UBIL", "BBII", "IIII"):
        if f"{scheme[0]}-" in used:
            return [f"{letter}-" for letter in scheme]
    return [""] * 4 if "O" in known and len(known) > 1 else ["B-", "B-", "I-", "I-"]


def _located(table: Table, number: int, text: str, cell: object) -> list[Span] | None:
    where = f"{table.name}, row {number}"
    if (spans := spans_in(cell)) is None:
        raise DataError(
            f"{where}: {cell_text(cell)[:80]} is not a list of character spans. "
            'Write each as {"start": 0, "end": 5, "label": "city"}.'
        )
    found = readings(text, spans)
    if not found:
        span = next((span for span in spans if not readings(text, [span])), spans[0])
        covers = f"covers {text[span.start : span.end][:60]!r}" + (f", not {span.quote[:60]!r}" if span.quote else "")
        raise DataError(
            f"{where}: the span {span.start} to {span.end} of a text of {len(text):,} characters {covers}. "
            "Export the rows again, with the texts as they were annotated."
        )
    if len(found) > 1:
        table.count("skipped rows whose spans depend on whether an emoji is one character or two", f"row {number}")
        return None
    return found[0]


def _words_and_tags(
    table: Table, number: int, text: str, spans: list[Span], prefixes: list[str]
) -> tuple[list[str], list[str]]:
    owners: list[Span | None] = [None] * len(text)
    for span in sorted(dict.fromkeys(spans), key=lambda span: span.start - span.end):
        if any(owners[span.start : span.end]):
            table.count("left out spans that overlap one at least as long", f"row {number}")
        else:
            owners[span.start : span.end] = [span] * (span.end - span.start)
    pieces: list[tuple[int, int]] = []
    for word in WORD.finditer(text):
        cuts = [cut for cut in range(word.start() + 1, word.end()) if owners[cut] is not owners[cut - 1]]
        if cuts:
            table.count("split words inside which a span starts or ends", f"row {number}")
        pieces += pairwise([word.start(), *cuts, word.end()])
    tags, (only, first, inner, last) = [], prefixes
    for owner, group in groupby(owners[start] for start, _ in pieces):
        size = len(list(group))
        marks = [only] if size == 1 else [first, *[inner] * (size - 2), last]
        tags += [mark + owner.label.strip() for mark in marks] if owner else ["O"] * size
    return [text[start:end] for start, end in pieces], tags
