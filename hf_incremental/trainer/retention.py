"""Accuracy on old and new labels, before and after a task, on rows that were not trained on."""

from collections.abc import Sequence
from typing import Any

from hf_incremental.checkpoint.state import State
from hf_incremental.metrics.scores import best_labels
from hf_incremental.rows import DatasetRows, StoredRows
from hf_incremental.rows.labels import model_labels, single_labels
from hf_incremental.rows.padding import identity
from hf_incremental.trainer.setting import Setting


class Retention:
    """Create it before the task changes the model."""

    def __init__(
        self,
        model: Any,
        state: State | None,
        old_labels: Sequence[str],
        training: DatasetRows,
        evaluation: Sequence[DatasetRows],
        setting: Setting,
    ) -> None:
        self._model, self._old, self._evaluation, self._setting = model, old_labels, evaluation, setting
        self._fair: list[bool] = []
        if evaluation:
            trained = set(training.identities)
            if state and state.replay is not None:
                trained.update(map(identity, StoredRows(state.replay, training.padding).rows))
            self._fair = [key not in trained for rows in evaluation for key in rows.identities]
            # Find a bad label now, and not after the training.
            self._references()
        self._before = self._accuracy().get("old_accuracy") if old_labels else None

    def result(self) -> dict[str, Any]:
        """Empty if there is nothing to measure on."""
        result = self._accuracy()
        if self._before is not None:
            result["old_accuracy_before"] = self._before
        if left_out := self._fair.count(False):
            result["trained_rows_left_out"] = left_out
        return result

    def _references(self) -> list[str]:
        return [name for rows in self._evaluation for name in single_labels(rows, model_labels(self._model))]

    def _accuracy(self) -> dict[str, Any]:
        if not any(self._fair):
            return {}
        # Importing `evaluate` takes a while, and most tasks have no use for it.
        from hf_incremental.metrics.accuracy import OldAndNewAccuracy

        names = model_labels(self._model)
        with self._setting.autocast():
            ids = [best_labels(self._model, rows, self._setting.progress("Measuring"))[0] for rows in self._evaluation]
        predictions = [names[index] for part in ids for index in part.tolist()]
        known = set(names)
        pairs = [
            (prediction, reference)
            for prediction, reference, fair in zip(predictions, self._references(), self._fair, strict=True)
            if fair and reference in known
        ]
        if not pairs:
            return {}
        predicted, references = zip(*pairs, strict=True)
        return OldAndNewAccuracy().compute(predictions=predicted, references=references, old_labels=self._old)
