"""Which rows a model has learned: a hash of each input, with its label and how often it came."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

COLUMNS = {"input": "uint64", "label": "str", "count": "int64", "task": "str", "text": "uint64"}
"""`label` is a target as JSON, and `task` the digest of the task that brought it. `text` is a hash of the raw text,
if any, which spares a known row its tokenizer. A count of 0 marks a removed row of an unlisted task."""
_ROW = ["input", "label"]


class Entry(NamedTuple):
    """Learned copies of the input that stands at `position` among some rows."""

    position: int
    target: Any
    copies: int
    task: str


class Difference(NamedTuple):
    """What learning some rows would change."""

    added: list[int]
    """The positions of those to learn."""
    withdrawn: list[Entry]
    """What they replace. Each has the position of an added row."""


def hashes(identities: Sequence[bytes]) -> np.ndarray:
    """With 64 bits, a new row is mistaken for one of a million known ones about once in 2·10¹³ rows."""
    return np.frombuffer(b"".join(identity[:8] for identity in identities), "<u8")


def _table(inputs: np.ndarray, targets: Sequence[Any], counts: Sequence[int] | int = 1, task: str = "") -> pd.DataFrame:
    named = cache(json.dumps)
    labels = [named(target) if isinstance(target, str) else json.dumps(target) for target in targets]
    return pd.DataFrame({"input": inputs, "label": labels, "count": counts, "task": task, "text": 0}).astype(COLUMNS)


def _summed(*tables: pd.DataFrame) -> pd.DataFrame:
    joined = pd.concat(tables, ignore_index=True)
    # Grouping is slow, and few inputs stand more than once.
    is_shared = joined["input"].duplicated(keep=False)
    summed = joined[is_shared].groupby(_ROW, as_index=False).agg({"count": "sum", "task": "first", "text": "max"})
    return pd.concat([joined[~is_shared], summed[summed["count"] != 0]], ignore_index=True).astype(COLUMNS)


def _counts_in(table: pd.DataFrame, wanted: pd.DataFrame) -> np.ndarray:
    """For each row of `wanted`, the count of its input and label in a summed `table`."""
    return wanted[_ROW].merge(table, "left", _ROW)["count"].fillna(0).to_numpy("int64")


@dataclass(frozen=True, eq=False)
class Ledger:
    rows: pd.DataFrame = field(default_factory=lambda: _table(hashes([]), []))
    unlisted: tuple[str, ...] = ()
    """The digests of tasks whose rows it lacks: those of format 1, or of a checkpoint that was published without it."""

    def __len__(self) -> int:
        return int(self.rows["count"].sum())

    @property
    def is_blank(self) -> bool:
        """Whether no task has had labelled rows."""
        return not (len(self) or self.unlisted)

    def __add__(self, other: Ledger) -> Ledger:
        return replace(self, rows=_summed(self.rows, other.rows))

    def by_text(self) -> dict[int, int]:
        found = self._learned[self._learned["text"] != 0]
        return dict(zip(found["text"].tolist(), found["input"].tolist(), strict=True))

    def inputs(self) -> np.ndarray:
        return np.asarray(self._learned["input"].unique())

    def knows(self, inputs: np.ndarray) -> np.ndarray:
        return pd.Series(inputs).isin(self._learned["input"]).to_numpy()

    def has_removed(self, inputs: np.ndarray) -> np.ndarray:
        return pd.Series(inputs).isin(self.rows["input"][self.rows["count"] == 0]).to_numpy()

    def entries(self, inputs: np.ndarray) -> list[Entry]:
        """All that is learned of these inputs, each at its first position."""
        found = pd.DataFrame({"input": inputs}).drop_duplicates().reset_index().merge(self._learned)
        return _entries(found["index"], found)

    def targets(self) -> list[Entry]:
        """Each different target of each task, with its number of rows."""
        found = self._learned.groupby(["label", "task"], as_index=False)["count"].sum()
        return _entries(found.index, found)

    def difference(self, inputs: np.ndarray, targets: Sequence[Any], replaces: Callable[[Entry], bool]) -> Difference:
        """The rows that it lacks, and the labels that they correct, as far as `replaces` allows.

        A label that an input no longer has is withdrawn. One that it has less often is withdrawn only as far as others
        have gained, since the rows need not be all that there are.
        """
        given, learned = _table(inputs, targets), self._learned
        is_added = given.groupby(_ROW).cumcount().to_numpy() >= _counts_in(learned, given)
        known = learned[learned["input"].isin(given["input"])]
        known = known.assign(shown=_counts_in(_summed(given), known))
        surplus = known[known["count"] > known["shown"]].sort_values("shown", kind="stable")
        places = defaultdict(list)
        for position, key in given["input"][given["input"].isin(surplus["input"])].items():
            places[key].append(position)
        gains, withdrawn = {key: int(is_added[found].sum()) for key, found in places.items()}, []
        for key, shown, entry in zip(surplus["input"], surplus["shown"], _entries(surplus.index, surplus), strict=True):
            copies = min(entry.copies - shown, gains[key]) if shown else entry.copies
            if copies > 0 and replaces(entry):
                position = max(places[key], key=is_added.__getitem__)
                if not is_added[position]:
                    # Of an input with two labels, the one that stays is learned anew, so that a task has a row.
                    is_added[position] = True
                    withdrawn.append(Entry(position, targets[position], 1, entry.task))
                withdrawn.append(entry._replace(position=position, copies=copies))
                gains[key] -= copies
        return Difference(is_added.nonzero()[0].tolist(), withdrawn)

    def plus(self, inputs: np.ndarray, targets: Sequence[Any], task: str, texts: Sequence[int] = ()) -> Ledger:
        rows = _table(inputs, targets, 1, task)
        return self + Ledger(rows.assign(text=np.array(texts, "uint64")) if len(texts) else rows)

    def minus(self, inputs: np.ndarray, entries: Sequence[Entry]) -> Ledger:
        """The entries' positions are among `inputs`."""
        keys, counts = inputs[[entry.position for entry in entries]], [-entry.copies for entry in entries]
        return self + Ledger(_table(keys, [entry.target for entry in entries], counts))

    def with_removed(self, inputs: np.ndarray) -> Ledger:
        fresh = np.unique(inputs[~self.has_removed(inputs)])
        return self + Ledger(_table(fresh, [""] * len(fresh), 0))

    def at_least(self, inputs: np.ndarray, targets: Sequence[Any], task: str) -> Ledger:
        """With those of these rows that it lacks."""
        added = self.difference(inputs, targets, lambda _: False).added
        return self.plus(inputs[added], [targets[at] for at in added], task)

    def relabelled(self, target_of: Callable[[Any], Any]) -> Ledger:
        """Rows that get None are dropped."""
        names = {label: json.dumps(target_of(json.loads(label))) for label in self.rows["label"].unique()}
        rows = self.rows.assign(label=self.rows["label"].map(names))
        return replace(self, rows=_summed(rows[rows["label"] != "null"]))

    def merged(self, other: Ledger, base: Ledger) -> tuple[Ledger, Ledger]:
        """The rows of two ledgers that continued from `base`, and what `self + other − base` holds too often (or, with
        a negative count, too seldom). Where both have changed an input's labels, `other`'s hold."""
        ours, theirs, start = self._learned, other._learned, base._learned
        changed = [_summed(one, _negated(start))["input"] for one in (ours, theirs)]
        is_theirs = theirs["input"].isin(changed[1])
        # Of a row that both have learned, as many copies stay as either has.
        both = _counts_in(ours[ours["input"].isin(changed[0])], theirs)
        theirs_now = theirs.assign(count=np.maximum(theirs["count"], both))[is_theirs]
        rows = _summed(ours[~ours["input"].isin(changed[1])], theirs_now)
        marks = pd.concat([self.rows, other.rows]).query("count == 0").drop_duplicates("input")
        unlisted = tuple(dict.fromkeys([*self.unlisted, *other.unlisted]))
        return Ledger(_summed(rows, marks), unlisted), Ledger(_summed(ours, theirs, _negated(start), _negated(rows)))

    def listing(self, tasks: Collection[str]) -> Ledger:
        return replace(self, unlisted=tuple(task for task in self.unlisted if task not in tasks))

    @property
    def _learned(self) -> pd.DataFrame:
        return self.rows[self.rows["count"] != 0]


def _negated(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(count=-table["count"])


def _entries(positions: Sequence[int], table: pd.DataFrame) -> list[Entry]:
    columns = zip(positions, table["label"], table["count"], table["task"], strict=True)
    return [Entry(position, json.loads(label), count, task) for position, label, count, task in columns]
