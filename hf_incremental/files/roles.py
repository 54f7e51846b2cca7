"""Which columns of a table hold the model's inputs and its targets."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from hf_incremental.errors import DataError
from hf_incremental.files.table import Request, Table, quoted


@dataclass(frozen=True)
class Role:
    """What a column is for, with its obvious names in groups of falling preference."""

    name: str
    obvious: tuple[str, ...]

    def matches(self, columns: Sequence[str], chosen: str | None) -> list[int]:
        if chosen in columns:
            return [index for index, column in enumerate(columns) if column == chosen]
        keys = list(map(column_key, columns))
        for group in [column_key(chosen)] if chosen else self.obvious:
            if found := [index for index, key in enumerate(keys) if key in group.split()]:
                return found
        return []

    def find(self, table: Table, chosen: str | None) -> int:
        found = self.matches(table.columns, chosen)
        flag = f"--{self.name}-column"
        if not found:
            missing = f"column {chosen!r}" if chosen else f"obvious {self.name} column"
            raise DataError(
                f"{table.name} has no {missing}. Its columns are {quoted(table.columns)}. "
                f"Name the {self.name} column with {flag}, or add a header row if there is none."
            )
        if len(found) > 1:
            raise DataError(
                f"{table.name} has several possible {self.name} columns: {quoted(table.columns[i] for i in found)}. "
                f"Choose one with {flag}, after renaming it if they share a name."
            )
        if not chosen and column_key(table.columns[found[0]]) not in (self.name, "tokens"):
            table.notes.append(f"{table.name}: took {table.columns[found[0]]!r} as the {self.name} column.")
        return found[0]


TEXT = Role("text", ("text", "texts sentence utterance message query question review comment content body input tweet"))
TEXT_PAIR = Role("text-pair", ())
WORDS = Role("text", ("tokens words",))
# One group, so that instruction, input and output is a question to the user and not half of each prompt.
SOURCE = Role("text", ("text source src input prompt instruction question document article dialogue sentence",))
# Data sets that have both keep the names in label_text and bare ids in label.
LABEL = Role(
    "label",
    (
        "labeltext labelname",
        "label",
        "labels class category intent target sentiment topic tag tags",
        "score rating",
        "cats",
    ),
)
TAGS = Role("label", ("nertags nerlabels ner", "tags labels tag label", "upos postags", "entities spans"))
ANSWER = Role("label", ("target tgt output completion response answer summary highlights translation", "label labels"))
REPLY = Role("label", ("output completion response answer",))

INPUT_ROLES = {
    "tags": Role("text", WORDS.obvious + TEXT.obvious),
    "text": Role("text", (*TEXT.obvious, "prompt document article")),
    "text_to_text": SOURCE,
}
TARGET_ROLES = {"tags": TAGS, "text_to_text": ANSWER}
PAIRED_TARGETS = ("single_label", "multi_label", "regression")
PAIRS = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
)


def column_key(column: str) -> str:
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", column).casefold())


def _obvious_pair(columns: Sequence[str], request: Request) -> list[int]:
    """A column called text is never passed over for a pair of other names."""
    keys = list(map(column_key, columns))
    if request.target in PAIRED_TARGETS:
        for pair in PAIRS[:1] if "text" in keys else PAIRS:
            if all(keys.count(name) == 1 for name in pair):
                return [keys.index(name) for name in pair]
    return []


def find_inputs(table: Table, request: Request) -> list[int]:
    """The column that the model reads, or the two of a pair. A lone image or audio column wins over its captions."""
    options, role = request.options, INPUT_ROLES.get(request.target, TEXT)
    if options.text_pair_column:
        if request.target not in PAIRED_TARGETS:
            raise DataError("Only classification and regression read pairs of texts. Leave out --text-pair-column.")
        both = [role.find(table, options.text_column), TEXT_PAIR.find(table, options.text_pair_column)]
        if both[0] == both[1] or any(table.columns[index] in table.media for index in both):
            raise DataError(
                f"{table.name}: a pair needs two columns of texts. Name them with --text-column and --text-pair-column."
            )
        return both
    if len(table.media) == 1 and not options.text_column and request.target in PAIRED_TARGETS:
        return [table.columns.index(next(iter(table.media)))]
    pair = _obvious_pair(table.columns, request)
    names = [table.columns[index] for index in pair]
    if pair and not options.text_column:
        table.notes.append(f"{table.name}: took {names[0]!r} and {names[1]!r} as a pair of texts.")
        return pair
    index = role.find(table, options.text_column)
    if request.running_text and column_key(table.columns[index]) != "text" and REPLY.matches(table.columns, None):
        raise DataError(
            f"{table.name} has prompts and answers ({quoted(table.columns)}), but this model learns one column of "
            "texts. Join them in a column called text, or name one with --text-column."
        )
    if pair[:1] == [index]:
        table.notes.append(f"{table.name}: read {names[0]!r} alone. --text-pair-column adds {names[1]!r}.")
    return [index]


def find_target(table: Table, request: Request, inputs: Sequence[int]) -> int:
    if table.target is not None:
        return table.target
    index = TARGET_ROLES.get(request.target, LABEL).find(table, request.options.label_column)
    if index in inputs:
        raise DataError(
            f"{table.name}: {table.columns[index]!r} cannot be both the input and the label. "
            "Name two columns with --text-column and --label-column."
        )
    return index


def names_input(columns: Sequence[str], request: Request) -> bool:
    role = INPUT_ROLES.get(request.target, TEXT)
    return bool(role.matches(columns, request.options.text_column) or _obvious_pair(columns, request))


def roles_named(columns: Sequence[str], request: Request) -> int:
    """How many of the input and the target these names include."""
    target = TARGET_ROLES.get(request.target, LABEL).matches(columns, request.options.label_column)
    return names_input(columns, request) + bool(target)
