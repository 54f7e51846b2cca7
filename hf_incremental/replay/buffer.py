"""The stored rows."""

import logging
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.files.table import quoted
from hf_incremental.heads.linear import features_of, head_values
from hf_incremental.replay.default_mix import CoreAndBorder
from hf_incremental.replay.selection import Candidates, Selection
from hf_incremental.rows import DatasetRows, JoinedRows, StoredRows
from hf_incremental.rows.collation import Collator
from hf_incremental.rows.labels import label_ids, model_labels, single_labels
from hf_incremental.rows.padding import MASK, identity, split


class ReplayBuffer:
    """Rows of earlier tasks, chosen by `selection`.

    `rows` is a `datasets.Dataset` with the label's name, the number of rows that each stands for (`weight`), the
    model's inputs without padding, and the text if it came untokenized.
    """

    def __init__(self, selection: Selection | None = None, rows: datasets.Dataset | None = None) -> None:
        self.selection = selection or CoreAndBorder()
        self.rows = datasets.Dataset.from_dict({"label": [], "weight": []}) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def update(
        self, model: Any, dataset: Any, processing_class: Any = None, data_collator: Collator | None = None
    ) -> None:
        """Store some of the rows that `model` has just learned."""
        rows, labels = self.joined(model, DatasetRows(dataset, model, processing_class, data_collator))
        self.keep(model, rows, labels, features_of(model, rows))

    def mix(
        self, model: Any, dataset: Any, processing_class: Any = None, data_collator: Collator | None = None
    ) -> torch.utils.data.Dataset[dict[str, Any]]:
        """New and stored rows as one tokenized data set with the model's label ids, for a stock `Trainer`."""
        return _Mixed(*self.joined(model, DatasetRows(dataset, model, processing_class, data_collator)))

    def joined(self, model: Any, new: DatasetRows) -> tuple[JoinedRows, Tensor]:
        """New and stored rows, and their label ids. A stored row that has come again, perhaps with a corrected label,
        gives way to the new one."""
        stored = StoredRows(self.rows, new.padding)
        identities = [identity(row) for row in stored.rows]
        names = single_labels(new, model_labels(model))
        if identities and (repeated := set(identities).intersection(new.identities)):
            now = dict(zip(new.identities, names, strict=True))
            if moved := {
                old for key, old in zip(identities, self.rows["label"], strict=True) if now.get(key, old) != old
            }:
                logging.getLogger(__name__).warning(
                    f"Rows that were learned as {quoted(sorted(moved))} have come again under other labels. The old "
                    "labels' statistics still count them: rename or retire a label that is no longer wanted."
                )
            self.rows = self.rows.select([row for row, key in enumerate(identities) if key not in repeated])
            stored = StoredRows(self.rows, new.padding)
        return JoinedRows(new, stored), label_ids(model, names + self.rows["label"][:])

    def keep(self, model: Any, rows: JoinedRows, labels: Tensor, features: Tensor, trim: bool = True) -> None:
        """Choose among the result of `joined`. Without `trim`, labels that have no new rows keep all of theirs."""
        weight, bias = head_values(model)
        losses = [
            functional.cross_entropy(functional.linear(part, weight, bias), targets, reduction="none")
            for part, targets in zip(features.split(4096), labels.split(4096), strict=True)
        ]
        weights = torch.cat([torch.ones(len(rows.new)), torch.tensor(self.rows["weight"][:])])
        candidates = Candidates(features, -(-torch.cat(losses)).expm1(), labels, weights)
        competes = torch.arange(len(rows)) < len(rows.new)
        if not self.selection.appends:
            competes = torch.isin(labels, labels[competes]) | trim
        contest = competes.nonzero()[:, 0]
        kept = torch.cat([contest[self.selection.select(candidates[contest])], (~competes).nonzero()[:, 0]]).sort()[0]
        shares = labels.bincount(weights)[labels[kept]] / labels[kept].bincount()[labels[kept]]
        names = model_labels(model)
        self.rows = self._table(rows, kept.tolist(), [names[label] for label in labels[kept].tolist()], shares)

    def _table(self, rows: JoinedRows, kept: list[int], labels: Sequence[str], weights: Tensor) -> datasets.Dataset:
        fresh = [position for position in kept if position < len(rows.new)]
        texts = rows.new.texts(fresh) if fresh else {}
        records = [
            {key: value.tolist() for key, value in row.items() if key != MASK or "input_ids" not in row}
            | {name: values[index] for name, values in texts.items()}
            for index, row in enumerate(rows.unpadded(fresh))
        ]
        records += self.rows.select([position - len(rows.new) for position in kept[len(fresh) :]]).to_list()
        columns = dict.fromkeys(key for record in records for key in record)
        table = {key: [record.get(key) for record in records] for key in columns}
        return datasets.Dataset.from_dict(table | {"label": list(labels), "weight": weights.tolist()})


class _Mixed(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, rows: JoinedRows, labels: Tensor) -> None:
        self._rows, self._labels = rows, labels
        # A collator wants the same keys in every row, and joining adds those that one side lacks.
        self._pattern = [0, len(rows) - 1]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> dict[str, Any]:
        label = int(self._labels[position])
        row = split(self._rows.batch([position, *self._pattern]))[0]
        return {key: value.tolist() for key, value in row.items()} | {"labels": label}
