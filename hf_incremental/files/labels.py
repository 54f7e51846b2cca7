"""Turn label cells into the names that the model knows, or will learn."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.table import cell_text, quoted
from hf_incremental.read_options import ReadOptions

MAX_LABELS = 50_000
MAX_LABEL_CHARACTERS = 1_000
# Below this many rows, one row for each label is as likely to be meant as to be a mistake.
UNIQUE_CHECK_ROWS = 20
UNIQUE_SHARE = 0.9
WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)(?:\.0+)?")
# doccano's. It leaves C# and #urgent whole.
JOINING_HASH = re.compile(r"(?<=\S)#(?=\w)")
STRAY_PUNCTUATION = re.compile(r"(?<=\w)(?:[_-]|[.,;:]\Z)")
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")


def _spelling(cell: Any) -> str:
    """A column with a gap is exported as floats, so 1.0 is the label 1."""
    text = cell_text(cell).strip()
    return whole[1] if (whole := WHOLE_NUMBER.fullmatch(text)) else text


class Spellings:
    """Collects the spellings in a column. Which label each stands for is settled once all have been seen."""

    def __init__(self, name: str, known: Sequence[str], options: ReadOptions) -> None:
        self._name = name
        self._known = list(known)
        self.known = {_spelling(label) for label in known}
        self._options = options
        self._counts: Counter[str] = Counter()
        self._first_row: dict[str, int] = {}
        self._rows = 0

    def add(self, number: int, items: list[Any]) -> list[str]:
        """The spellings of a row's labels, without the empty ones."""
        spellings = []
        for item in items:
            if isinstance(item, (list, tuple, dict, bytes)):
                raise self._error(number, "the label is a nested value. Name a column of labels with --label-column.")
            if spelling := _spelling(item):
                if spelling not in self._first_row:
                    self._admit(number, spelling)
                self._counts[spelling] += 1
                spellings.append(spelling)
        self._rows += 1
        return spellings

    def _admit(self, number: int, spelling: str) -> None:
        if len(self._first_row) == MAX_LABELS:
            raise self._error(number, f"over the limit of {MAX_LABELS:,} labels. Check --label-column.")
        if len(spelling) > MAX_LABEL_CHARACTERS:
            raise self._error(number, f"a label of over {MAX_LABEL_CHARACTERS:,} characters. Check --label-column.")
        if SPREADSHEET_ERROR.fullmatch(spelling):
            raise self._error(number, f"the label is the spreadsheet error {spelling}. Correct its formula.")
        self._first_row[spelling] = number

    def split_joined(self) -> dict[str, list[str]]:
        """The parts of each new spelling such as a#b, if the column shows that # joins labels, as a alone would."""
        new = [] if self._options.exact_labels else [one for one in self._counts if one not in self.known]
        joined = {spelling: parts for spelling in new if len(parts := JOINING_HASH.split(spelling)) > 1}
        if not any(part in self._counts or part in self.known for parts in joined.values() for part in parts):
            return {}
        for spelling, parts in joined.items():
            count, number = self._counts.pop(spelling), self._first_row.pop(spelling)
            self._counts.update(dict.fromkeys(parts, count))
            self._first_row |= {part: number for part in parts if part not in self._first_row}
        return joined

    def settle(self, training: bool, column_is_certain: bool) -> tuple[dict[str, str], list[str]]:
        """The label that each spelling stands for, and notes for the summary."""
        if self._options.label_ids:
            return self._by_id(), []
        self._refuse_possible_ids()
        labels = self._by_name()
        notes = []
        if changed := [f"{old} → {new}" for old, new in labels.items() if old != new]:
            notes.append(
                f"{self._name}: matched labels to another spelling ({len(changed):,}): {quoted(changed, 5)}. "
                "--exact-labels keeps them apart."
            )
        new = set(labels.values()).difference(self._known)
        if training:
            notes += self._lookalikes(new)
            self._refuse_too_many(len(new), column_is_certain)
        elif new and self._known:
            uses = sum(self._counts[spelling] for spelling in labels if labels[spelling] in new)
            notes.append(f"{self._name}: labels that the model does not know (uses: {uses:,}): {quoted(sorted(new))}.")
        return labels, notes

    def _by_id(self) -> dict[str, str]:
        if not self._known:
            raise DataError(f"{self._name}: the model has no labels yet, so it has no ids. Leave out --label-ids.")
        names = {str(index): label for index, label in enumerate(self._known)}
        for spelling, number in self._first_row.items():
            if spelling not in names:
                raise self._error(
                    number,
                    f"{spelling!r} is not one of the model's ids, 0 to {len(names) - 1}. "
                    "To add labels, write all labels as names and leave out --label-ids.",
                )
        return names

    def _refuse_possible_ids(self) -> None:
        if any(map(WHOLE_NUMBER.fullmatch, self._known)) or not all(map(WHOLE_NUMBER.fullmatch, self._first_row)):
            return
        for spelling, number in self._first_row.items():
            if 0 <= int(spelling) < len(self._known):
                raise self._error(
                    number,
                    f"the label {spelling} could be a new name or the model's id for {self._known[int(spelling)]!r}. "
                    "Pass --label-ids if the numbers are the model's ids; otherwise write the labels as words.",
                )

    def _by_name(self) -> dict[str, str]:
        """The model's spelling wins, and after it the most frequent one in the file."""
        candidates: dict[str, list[str]] = defaultdict(list)
        for label in self._known:
            candidates[self._key(label)].append(label)
        labels = {}
        for spelling, _ in self._counts.most_common():
            matches = candidates.setdefault(self._key(spelling), [unicodedata.normalize("NFC", spelling)])
            if len(matches) > 1 and spelling not in matches:
                problem = f"the label {spelling!r} could be any of the model's {quoted(matches)}. Spell it exactly."
                raise self._error(self._first_row[spelling], problem)
            labels[spelling] = spelling if spelling in matches else matches[0]
        return labels

    def _key(self, label: str) -> str:
        if self._options.exact_labels:
            return _spelling(label)
        folded = unicodedata.normalize("NFKC", _spelling(label)).casefold()
        # Cf holds the invisible characters that come along with pasted text.
        return "".join(char for char in folded if not char.isspace() and unicodedata.category(char) != "Cf")

    def _lookalikes(self, new: set[str]) -> list[str]:
        """Punctuation can tell labels apart, so these stay as they are."""
        groups = defaultdict(list)
        for label in [*self._known, *sorted(new)]:
            groups[STRAY_PUNCTUATION.sub("", self._key(label))].append(label)
        alike = [" / ".join(group) for group in groups.values() if len(group) > 1 and not new.isdisjoint(group)]
        return [f"{self._name}: kept labels apart that differ only by punctuation: {quoted(alike, 5)}."] * bool(alike)

    def _refuse_too_many(self, new: int, column_is_certain: bool) -> None:
        if new + len(self._known) > MAX_LABELS:
            raise DataError(
                f"{self._name}: {new:,} new labels would take the model over the limit of {MAX_LABELS:,}. "
                "Check --label-column."
            )
        values = max(self._rows, self._counts.total())
        if not column_is_certain and self._rows >= UNIQUE_CHECK_ROWS and new > UNIQUE_SHARE * values:
            raise DataError(
                f"{self._name}: {new:,} different labels in {self._rows:,} rows ({quoted(self._first_row, 3)}), "
                "which looks like ids, texts or measurements. Name the right column with --label-column; "
                "naming this one confirms it."
            )

    def _error(self, number: int, problem: str) -> DataError:
        return DataError(f"{self._name}, row {number}: {problem}")
