"""CoNLL files: one word a line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from hf_incremental.errors import DataError
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.roles import TAGS, Role
from hf_incremental.files.table import Request, Row, Table

SUFFIXES = [".conll", ".conllu", ".bio", ".iob", ".iob2"]
MAX_SENTENCE_WORDS = 100_000
SAMPLE_LINES = 30
CONLLU_WIDTH, CONLLU_UPOS = 10, 3
# CoNLL-U lists a contraction (1-2) and an elided word (1.1) beside the sentence's words.
NOT_A_WORD = re.compile(r"\d+[-.]\d+")
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
WORD = Role("text", ("word words token tokens form", "text"))
SENTENCE_ID = Role("sentence", ("sentence sentence# sentenceid sentid",))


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
    """Without a header, columns are called by their numbers, but for the words and the tags where no flag is given."""
    if request.target != "tags":
        raise DataError(
            f"{file.name} holds a tag for each word. It needs a model for token classification, which "
            "`learn --task token-classification` makes of a bare encoder."
        )
    sample = _sample(file)
    if not sample:
        return Table(file.name, [], iter([]))
    options, first = request.options, sample[0]
    words = WORD.matches(first, options.text_column) or WORD.matches(first, None)
    if words and (TAGS.matches(first, options.label_column) or TAGS.matches(first, None)) not in ([], words):
        columns = ["tokens" if i == words[0] and not options.text_column else name for i, name in enumerate(first)]
        return Table(file.name, columns, _sentences(file, len(first), False, first))
    width = len(first)
    numbered = width > 2 and all(fields[0].isdecimal() or NOT_A_WORD.fullmatch(fields[0]) for fields in sample)
    columns = [str(position + 1) for position in range(width)]
    word, tag = int(numbered), CONLLU_UPOS if numbered and width == CONLLU_WIDTH else width - 1
    if not options.text_column:
        columns[word] = "tokens"
    if not options.label_column and tag != word:
        columns[tag] = "label"
    table = Table(file.name, columns, _sentences(file, width, numbered, None))
    if width > 2 and not options.label_column and request.labelled:
        table.notes.append(f"{file.name}: took column {tag + 1} as the tags. --label-column gives another number.")
    return table


def _sentences(file: TextFile, width: int, numbered: bool, header: list[str] | None) -> Iterator[Row]:
    """A sentence ends at a blank line, or where a column of sentence ids changes. Its number is its first line's."""
    ids = SENTENCE_ID.matches(header or [], None)
    start = 0
    words: list[list[str]] = []
    for number, line in enumerate(chain(file.lines(), [""]), 1):
        fields = _fields(line)
        # A # is also a word, and so is a hashtag.
        comment = line.startswith("#") and (numbered or (line[1:2] == " " and (len(fields) != width or "=" in line)))
        if (not words and (comment or fields == header)) or (numbered and fields and NOT_A_WORD.fullmatch(fields[0])):
            continue
        if fields and len(fields) != width:
            raise DataError(
                f"{file.name}, line {number}: {len(fields)} columns, where the first word has {width}. "
                "Write one word a line, with its tag after a tab."
            )
        if words and (not fields or any(fields[index] not in ("", words[0][index]) for index in ids)):
            yield start, list(map(list, zip(*words, strict=True)))
            words = []
        if fields:
            start = start if words else number
            words.append(fields)
        if len(words) > MAX_SENTENCE_WORDS:
            raise DataError(
                f"{file.name}, line {start}: a sentence of over {MAX_SENTENCE_WORDS:,} words. "
                "Put a blank line after each sentence."
            )
