"""CoNLL files: one word a line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import islice

from hf_incremental.errors import DataError
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.table import Request, Row, Table

SUFFIXES = [".conll", ".conllu", ".bio", ".iob", ".iob2"]
MAX_SENTENCE_WORDS = 100_000
SAMPLE_LINES = 30
CONLLU_WIDTH, CONLLU_UPOS = 10, 3
# CoNLL-U lists a contraction (1-2) and an elided word (1.1) beside the sentence's words.
NOT_A_WORD = re.compile(r"\d+[-.]\d+")
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
HEADER = re.compile(r"(?:word|token|form|text)s?\b.*\b(?:ner|(?:ner_)?tags?|labels?)", re.IGNORECASE)


def _fields(line: str) -> list[str]:
    """No quoting: a double quote is a word like any other."""
    if not line.strip() or line.startswith("-DOCSTART-"):
        return []
    if "\t" in line.rstrip():
        return [field.strip(" ") for field in line.rstrip().split("\t")]
    return re.split(" +", line.rstrip().lstrip(" "))


def _sample(file: TextFile) -> list[list[str]]:
    lines = (_fields(line) for line in file.lines() if not line.startswith("#"))
    return list(islice(filter(None, lines), SAMPLE_LINES))


def has_entity_tags(file: TextFile) -> bool:
    """Whether the lines are words with their tags, and so cannot be texts."""
    sample = _sample(file)[1:]
    return bool(sample) and all(len(fields) > 1 and ENTITY_TAG.fullmatch(fields[-1]) for fields in sample)


def read_conll(file: TextFile, request: Request) -> Table:
    """Columns are called by their numbers, but for the words and the tags where no flag names those."""
    if request.target != "tags":
        raise DataError(f"{file.name} holds a tag for each word. It needs a model for token classification.")
    sample = _sample(file)
    if not sample:
        return Table(file.name, [], iter([]))
    header = bool(HEADER.fullmatch(" ".join(sample[0])))
    width = len(sample[0])
    numbered = width > 2 and all(fields[0].isdecimal() or NOT_A_WORD.fullmatch(fields[0]) for fields in sample)
    columns = [str(position + 1) for position in range(width)]
    word, tag = int(numbered), CONLLU_UPOS if numbered and width == CONLLU_WIDTH else width - 1
    if not request.options.text_column:
        columns[word] = "tokens"
    if not request.options.label_column and tag != word:
        columns[tag] = "label"
    table = Table(file.name, columns, _sentences(file, width, numbered, sample[0] if header else None))
    if width > 2 and not request.options.label_column and request.labelled:
        table.notes.append(f"{file.name}: took column {tag + 1} as the tags. --label-column gives another number.")
    return table


def _sentences(file: TextFile, width: int, numbered: bool, header: list[str] | None) -> Iterator[Row]:
    """A sentence's number is that of its first line."""
    start = 0
    words: list[list[str]] = []
    for number, line in enumerate(file.lines(), 1):
        if not (fields := _fields(line)):
            if words:
                yield start, list(map(list, zip(*words, strict=True)))
            words = []
            continue
        # A # is also a word, and so is a hashtag.
        comment = line.startswith("#") and (numbered or (line[1:2] == " " and (len(fields) != width or "=" in line)))
        if (not words and (comment or fields == header)) or (numbered and NOT_A_WORD.fullmatch(fields[0])):
            continue
        if len(fields) != width:
            raise DataError(
                f"{file.name}, line {number}: {len(fields)} columns, where the first word has {width}. "
                "Write one word a line, with its tag after a tab."
            )
        if len(words) == MAX_SENTENCE_WORDS:
            raise DataError(
                f"{file.name}, line {start}: a sentence of over {MAX_SENTENCE_WORDS:,} words. "
                "Put a blank line after each sentence."
            )
        start = start if words else number
        words.append(fields)
    if words:
        yield start, list(map(list, zip(*words, strict=True)))
