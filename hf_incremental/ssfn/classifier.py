"""The SSFN head as a scikit-learn estimator, for features that are plain arrays."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, is_multilabel, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.ssfn.learner import Learner
from hf_incremental.ssfn.settings import MULTI_LABEL, SINGLE_LABEL, SSFNSettings
from hf_incremental.ssfn.updates import new_learner

_PREDICTION_ROWS = 4096


class SSFNClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that learns new rows and labels in closed form, without the old rows.

    ``y`` holds a label for each row, or is a 0/1 matrix with a column for each label.

    Args:
        update, num_layers, width, ridge, forgetting_factor, constrained: See `SSFNSettings`.
        threshold: ``predict`` abstains where the likeliest label's probability is below this. For a 0/1 matrix, it
            leaves out the labels whose probability is below this or below one half.
        abstain_label: What ``predict`` returns for a row on which it abstains. Give it the labels' type, such as -1 for
            integers, or scikit-learn's metrics refuse the mix.
        random_state: Fixes the random matrices.

    Attributes:
        classes_: The labels that have had rows, sorted; for a 0/1 matrix, its column numbers.
        num_layers_: The number of random layers in use.
        ridge_: The ridge in use.

    Example:
        >>> SSFNClassifier().fit(old_features, old_labels).partial_fit(new_features, new_labels).predict(features)
    """

    def __init__(
        self,
        *,
        update: str = "exact",
        num_layers: int | None = None,
        width: int | None = None,
        ridge: float | None = None,
        forgetting_factor: float = 10.0,
        constrained: bool = False,
        threshold: float = 0.0,
        abstain_label: Any = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.update = update
        self.num_layers = num_layers
        self.width = width
        self.ridge = ridge
        self.forgetting_factor = forgetting_factor
        self.constrained = constrained
        self.threshold = threshold
        self.abstain_label = abstain_label
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from these rows alone."""
        return self._learn(X, y, None)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn one more task, whose labels may be new. ``classes`` is accepted for compatibility, and not needed."""
        return self._learn(X, y, getattr(self, "_learner", None))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each of ``classes_``."""
        check_is_fitted(self, "classes_")
        features = _tensor(validate_data(self, X, dtype=np.float64, reset=False))
        logits = torch.cat([self._head(rows) for rows in features.split(_PREDICTION_ROWS)])
        if self._learner.problem_type == SINGLE_LABEL:
            return logits.softmax(1).numpy()
        probabilities = np.zeros((len(logits), len(self.classes_)))
        probabilities[:, [int(name) for name in self._outputs]] = logits.sigmoid().numpy()
        return probabilities

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest label of each row, or ``abstain_label``; after learning from a 0/1 matrix, such a matrix."""
        probabilities = self.predict_proba(X)
        threshold = self._checked_threshold()
        if self._learner.problem_type == MULTI_LABEL:
            return (probabilities >= max(threshold, 0.5)).astype(int)
        labels = self.classes_[probabilities.argmax(1)]
        if threshold == 0:
            return labels
        abstention = np.asarray(self.abstain_label)
        if abstention.dtype.kind != labels.dtype.kind:  # NumPy would turn numbers into strings.
            labels = labels.astype(object)
        return np.where(probabilities.max(1) < threshold, abstention, labels)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _learn(self, X: ArrayLike, y: ArrayLike, learner: Learner | None) -> Self:
        self._checked_threshold()
        settings = self._settings(learner)
        features, labels = validate_data(self, X, y, dtype=np.float64, multi_output=True, reset=learner is None)
        check_classification_targets(labels)
        problem_type = MULTI_LABEL if is_multilabel(labels) else SINGLE_LABEL
        known = None if learner is None else self.classes_
        learner = learner or new_learner(settings, problem_type)
        learner.reconfigure(settings)
        if problem_type != learner.problem_type:
            raise DataError(f"Expected targets for {learner.problem_type}, as before, but got {problem_type}.")
        targets: list[Any]
        if problem_type == MULTI_LABEL:
            matrix = labels.toarray() if hasattr(labels, "toarray") else labels
            classes = np.arange(max(matrix.shape[1], 0 if known is None else len(known)))
            targets = [[str(column) for column in np.flatnonzero(row == 1)] for row in matrix]
        else:
            labels = column_or_1d(labels, warn=True)
            classes = unique_labels(labels) if known is None else unique_labels(known, labels)
            targets = [_name(label) for label in labels]
        learner.add(_tensor(features), targets)
        self._outputs, self._head = learner.solve([_name(label) for label in classes])
        self._learner: Learner = learner
        self.classes_: np.ndarray = classes
        self.num_layers_, self.ridge_ = learner.summary["depth"], learner.summary["ridge"]
        return self

    def _settings(self, learner: Learner | None) -> SSFNSettings:
        if isinstance(self.random_state, Integral):
            seed = int(self.random_state)
        else:
            seed = learner.settings.seed if learner else int(check_random_state(self.random_state).randint(2**31 - 1))
        return SSFNSettings(
            self.update, self.num_layers, self.width, self.ridge, self.forgetting_factor, self.constrained, seed
        )

    def _checked_threshold(self) -> float:
        if not (isinstance(self.threshold, Real) and 0 <= float(self.threshold) <= 1):
            raise IncrementalError(f"Expected `threshold` to be a probability, 0 to 1, but got {self.threshold!r}.")
        return float(self.threshold)


def _tensor(array: np.ndarray) -> torch.Tensor:
    """PyTorch shares neither read-only nor reversed arrays."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _name(label: Any) -> str:
    """One name for labels that compare equal, such as 1, 1.0 and True."""
    return str(label) if isinstance(label, str) else str(int(label))
