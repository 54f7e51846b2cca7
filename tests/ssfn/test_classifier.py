import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import check_estimator

from hf_incremental import SSFNClassifier
from hf_incremental.errors import IncrementalError


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    return x[::2], y[::2], x[1::2], y[1::2]


@pytest.mark.parametrize("settings", [{"width": 32}, {"update": "lwf", "width": 32, "num_layers": 2}])
def test_passes_scikit_learn_s_checks(settings):
    check_estimator(SSFNClassifier(**settings), on_skip=None)


def test_one_label_at_a_time_equals_one_fit(digits):
    x, y, x_test, y_test = digits
    joint, stepwise = SSFNClassifier(width=64).fit(x, y), SSFNClassifier(width=64)
    for label in [7, 2, 9, 0, 1, 8, 3, 6, 5, 4]:
        stepwise.partial_fit(x[y == label], y[y == label])
    np.testing.assert_array_equal(stepwise.classes_, range(10))
    np.testing.assert_allclose(stepwise.predict_proba(x_test), joint.predict_proba(x_test), atol=1e-8)
    assert joint.score(x_test, y_test) > 0.96


@pytest.mark.parametrize("constrained", [False, True])
def test_adaptive_lwf_grows_and_keeps_the_old_labels(digits, constrained):
    x, y, x_test, y_test = digits

    def accuracies(factor):
        head = SSFNClassifier(update="lwf", num_layers=2, width=100, forgetting_factor=factor, constrained=constrained)
        head.fit(x[y >= 5], y[y >= 5]).set_params(num_layers=4).partial_fit(x[y < 5], y[y < 5])
        assert head.num_layers_ == 4
        right = head.predict(x_test) == y_test
        return right[y_test >= 5].mean(), right[y_test < 5].mean()

    (old, new), (forgetful_old, _) = accuracies(10), accuracies(1e-4)
    assert min(old, new) > 0.75
    assert forgetful_old < old - 0.2


@pytest.mark.parametrize(
    ("names", "abstention"), [(np.arange(10), -1), (np.arange(10), "unsure"), ([*"abcdefghij"], None)]
)
def test_abstains_below_the_threshold(digits, names, abstention):
    x, y, x_test, y_test = digits
    names = np.asarray(names)
    head = SSFNClassifier(width=32, threshold=0.9, abstain_label=abstention).fit(x, names[y])
    predicted, unsure = head.predict(x_test), head.predict_proba(x_test).max(1) < 0.9
    assert 0 < unsure.mean() < 0.5
    assert set(predicted[unsure]) == {abstention}
    assert (predicted[~unsure] == names[y_test][~unsure]).mean() > 0.99


def test_learns_a_matrix_of_labels_with_an_empty_column(digits):
    x, y, x_test, y_test = digits

    def matrix(labels):
        return np.stack([labels % 2 == 0, labels < 0, labels < 3], axis=1).astype(int)

    assert (SSFNClassifier(width=64).fit(x, matrix(y)).predict(x_test) == matrix(y_test)).mean() > 0.96


@pytest.mark.parametrize(
    "setting",
    [
        {"update": "sgd"},
        {"num_layers": -1},
        {"ridge": 0},
        {"forgetting_factor": np.nan},
        {"threshold": 2},
        {"width": 1.5},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(IncrementalError, match=next(iter(setting))):
        SSFNClassifier(**setting).fit([[0.0], [1.0]], [0, 1])


def test_does_not_import_transformers():
    code = "import sys; from hf_incremental import SSFNClassifier; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_lwf_does_not_overfit_a_first_task_of_about_as_many_rows_as_nodes(blobs):
    (x, y), test = blobs(200, 10, 120, spread=2.5), blobs(1000, 10, 120, spread=2.5, seed=1)
    head = SSFNClassifier(update="lwf", num_layers=5, width=250).fit(x.numpy(), y)
    weaker = SSFNClassifier(update="lwf", num_layers=5, width=250, ridge=head.ridge_ / 10).fit(x.numpy(), y)
    assert head.score(test[0].numpy(), test[1]) > max(0.85, weaker.score(test[0].numpy(), test[1]) + 0.03)
