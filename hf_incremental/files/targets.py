"""How the target column of each task type is read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import datasets

from hf_incremental.errors import DataError
from hf_incremental.files.labels import Spellings
from hf_incremental.files.lists import items_of, parsed, unwrapped
from hf_incremental.files.regression import Numbers
from hf_incremental.files.spans import spans_in
from hf_incremental.files.storage import Rename
from hf_incremental.files.table import Item, Request, Table, cell_text, quoted, text_in

STRING = datasets.Value("string")
WORD_A_ROW_CHECK_ROWS = 20
BRACKETS = frozenset("[{(")
BROKEN_OBJECT = re.compile(r"""\{\s*["']?\w+["']?\s*:""")
ONE_LABEL = "Keep one label a row, or start a model with --task multi-label."


class TargetColumn(ABC):
    feature: Any = STRING
    hint = ""
    """More advice for a row whose target is missing."""

    def __init__(self, table: Table, request: Request, known: Sequence[str], training: bool) -> None:
        self._table = table

    @abstractmethod
    def read(self, number: int, cell: Any, item: Item) -> Any:
        """The target in a cell that is not empty. `item` is the row's input."""

    def settle(self) -> Rename | None:
        """Check the column as a whole, and say how what `read` gave must be rewritten, if at all."""
        return None

    def _error(self, number: int, problem: str) -> DataError:
        return DataError(f"{self._table.name}, row {number}: {problem}")


def _alone(cell: Any) -> Any:
    """Labelling tools write even one answer as a list."""
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


class TextTarget(TargetColumn):
    def read(self, number: int, cell: Any, item: Item) -> str:
        return text_in(_alone(cell), self._table.name, number, "label")


class NumberTarget(TargetColumn):
    feature = datasets.Value("float64")

    def __init__(self, table: Table, request: Request, known: Sequence[str], training: bool) -> None:
        super().__init__(table, request, known, training)
        self._numbers = Numbers(table.name)

    def read(self, number: int, cell: Any, item: Item) -> float:
        return self._numbers.read(number, _alone(unwrapped(parsed(cell))))

    def settle(self) -> None:
        self._numbers.check_decimal_marks()


class NamedTarget(TargetColumn):
    def __init__(self, table: Table, request: Request, known: Sequence[str], training: bool) -> None:
        super().__init__(table, request, known, training)
        self._spellings = Spellings(table.name, known, request.options)
        self._training = training
        self._column_is_certain = table.declares_labels or bool(request.options.label_column)

    def _listed(self, number: int, cell: Any) -> list[Any] | None:
        """The labels of a cell that is a list or an object, or has one printed in it."""
        if isinstance(cell, str):
            if cell.strip() in self._spellings.known:
                return [cell]
            if BRACKETS.isdisjoint(cell):
                return None
        value = unwrapped(parsed(cell))
        if isinstance(value, list) and value and isinstance(value[0], dict | list) and spans_in(value):
            raise self._error(number, "the labels are spans of the text. Pass --task token-classification.")
        if isinstance(value, dict) or (isinstance(value, str) and BROKEN_OBJECT.search(value)):
            raise self._error(number, "the label is a nested value. Name a column of labels with --label-column.")
        return value if isinstance(value, list) else None

    def _labels(self) -> dict[str, str]:
        labels, notes = self._spellings.settle(self._training, self._column_is_certain)
        self._table.notes += notes
        return labels


class SingleLabel(NamedTarget):
    def read(self, number: int, cell: Any, item: Item) -> str:
        found = self._spellings.add(number, [cell] if (listed := self._listed(number, cell)) is None else listed)
        if len(found) != 1:
            raise self._error(number, f"{len(found)} labels, where this task takes one. {ONE_LABEL}")
        return found[0]

    def settle(self) -> Rename:
        if joined := self._spellings.split_joined():
            raise DataError(
                f"{self._table.name}: {quoted(joined, 3)} joins several labels, where this task takes one. "
                f"{ONE_LABEL} --exact-labels keeps it as one label."
            )
        return self._labels().__getitem__


class MultiLabel(NamedTarget):
    feature = datasets.List(STRING)
    hint = " Write [] where no label applies."

    def read(self, number: int, cell: Any, item: Item) -> list[str]:
        found = self._spellings.add(
            number, self._split(cell) if (listed := self._listed(number, cell)) is None else listed
        )
        if len(found) > 2 and set(found) <= {"0", "1"}:
            raise self._error(number, "the labels are a vector of 0 and 1. List the names of the labels that apply.")
        return found

    def _split(self, cell: Any) -> list[Any]:
        if not isinstance(cell, str):
            return [cell]
        text = cell.strip()
        if text[0] + text[-1] in ("[]", "{}"):
            # A list as a person types it or PostgreSQL prints it, with few quotes or none.
            return ["".join(item) for item in re.findall(r""""([^"]*)"|'([^']*)'|([^,\s][^,]*)""", text[1:-1])]
        return text.split("|") if "|" in text else re.split("[,;]", text)

    def settle(self) -> Rename:
        if joined := self._spellings.split_joined():
            self._table.notes.append(
                f"{self._table.name}: split {quoted(joined, 3)} at #. --exact-labels keeps it whole."
            )
        labels = self._labels()
        return lambda cell: list(dict.fromkeys(labels[part] for one in cell for part in joined.get(one, [one])))


class Tags(NamedTarget):
    feature = datasets.List(STRING)
    _rows = _words = 0

    def read(self, number: int, cell: Any, item: Item) -> list[str]:
        tags, words = self._spellings.add(number, cells := items_of(cell)), len(item["tokens"])
        if len(tags) != words or len(cells) != words:
            raise self._error(
                number,
                f"{words} words, but {len(tags)} tags in {len(cells)} places ({cell_text(cell)[:60]}). "
                "Give each word one tag, such as O for a word outside any entity.",
            )
        self._rows += 1
        self._words += words
        return tags

    def settle(self) -> Rename:
        if self._words == self._rows >= WORD_A_ROW_CHECK_ROWS:
            raise DataError(
                f"{self._table.name} has one word in each row, so its sentences cannot be told apart. "
                "Give a sentence a row, or use a .conll file with a blank line after each sentence."
            )
        labels = self._labels()
        return lambda cell: [labels[spelling] for spelling in cell]


TARGET_COLUMNS: dict[str, type[TargetColumn]] = {
    "single_label": SingleLabel,
    "multi_label": MultiLabel,
    "regression": NumberTarget,
    "tags": Tags,
    "text_to_text": TextTarget,
}
