"""How well old and new labels do, before and after a task, on rows that were not trained on."""

from collections.abc import Sequence
from typing import Any

from hf_incremental.checkpoint.locate import learned_labels
from hf_incremental.checkpoint.state import State
from hf_incremental.metrics.scores import answers_of
from hf_incremental.rows import DatasetRows, StoredRows
from hf_incremental.rows.labels import has_labels, model_labels
from hf_incremental.rows.padding import identity
from hf_incremental.tasks import task_type
from hf_incremental.trainer.setting import Setting


class Retention:
    """Create it before the task changes the model."""

    def __init__(
        self,
        model: Any,
        state: State | None,
        training: DatasetRows,
        evaluation: Sequence[DatasetRows],
        setting: Setting,
    ) -> None:
        self._model, self._evaluation, self._setting = model, list(filter(has_labels, evaluation)), setting
        self._kind = task_type(model, training)
        self._old = learned_labels(model, state)
        self._fair: list[bool] = []
        if self._evaluation:
            trained = set(training.identities)
            if state and state.replay is not None:
                trained.update(map(identity, StoredRows(state.replay, training.padding).rows))
            self._fair = [key not in trained for rows in self._evaluation for key in rows.identities]
            # Find a bad label now, and not after the training.
            self._targets()
        self._before = self._measure(self._old).get("old_accuracy") if self._old else None

    def result(self, state: State) -> dict[str, Any]:
        """The entries of the task's record. Rows of labels that are still to be learned are not scored."""
        learned, old = learned_labels(self._model, state), set(self._old)
        figures = self._measure(learned)
        if self._before is not None:
            figures["old_accuracy_before"] = self._before
        if left_out := self._fair.count(False):
            figures["trained_rows_left_out"] = left_out
        added = [label for label in learned if label not in old and self._kind.flag != "regression"]
        return {"labels_added": added, "evaluation": figures}

    def _targets(self) -> list[Any]:
        return [target for rows in self._evaluation for target in self._kind.targets(rows, model_labels(self._model))]

    def _measure(self, labels: Sequence[str]) -> dict[str, Any]:
        known, targets = set(labels), self._targets()
        scored = [
            row for row, fair in enumerate(self._fair) if fair and known >= set(self._kind.labels_of(targets[row]))
        ]
        if not scored:
            return {}
        progress = self._setting.progress("Measuring")
        with self._setting.autocast():
            answers = [one for rows in self._evaluation for one in answers_of(self._model, rows, progress=progress)[0]]
        return self._kind.measure([answers[row] for row in scored], [targets[row] for row in scored], self._old)
