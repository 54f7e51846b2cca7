import numpy as np
import pytest

from hf_incremental.evaluation.transfer import accuracy_matrix, transfer_metrics
from tests.histories import entry, history_of


def as_published(matrix):
    earlier = range(len(matrix) - 1)
    return {
        "average_accuracy": matrix[-1].mean(),
        "backward_transfer": np.mean([matrix[-1, j] - matrix[j, j] for j in earlier]),
        "forward_transfer": np.mean([matrix[j, j + 1] for j in earlier]),
        "forgetting": np.mean([matrix[j:-1, j].max() - matrix[-1, j] for j in earlier]),
    }


@pytest.mark.parametrize("tasks", [2, 3, 7, 20])
def test_the_figures_are_the_published_ones(tasks):
    matrix = np.random.default_rng(tasks).random((tasks, tasks))
    history = history_of(matrix.tolist())
    assert transfer_metrics(history) == pytest.approx(as_published(matrix))
    assert accuracy_matrix(history) == {i + 1: {j + 1: matrix[i, j] for j in range(i + 1)} for i in range(tasks)}


def test_signs_mean_the_same_for_a_loss():
    history = history_of([[2.0, 9, 9], [1.5, 3.0, 9], [2.5, 3.5, 3.0]], measure="loss")
    assert transfer_metrics(history) == {"average_loss": 3.0, "backward_transfer": -0.5, "forgetting": 0.75}


def test_one_task_has_only_an_average():
    assert transfer_metrics([entry({1: (0.0, 0.9)}, measure="f1")]) == {"average_f1": 0.9}


def test_what_a_stock_model_knew_is_task_zero():
    assert transfer_metrics([entry({0: (0.9, 0.8), 1: (0.3, 1.0)})]) == pytest.approx(
        {"average_accuracy": 0.9, "backward_transfer": -0.1, "forgetting": 0.1, "forward_transfer": 0.3}
    )


@pytest.mark.parametrize("history", [[], [entry(None)], [entry({1: (None, 0.9)}), entry(None)], [entry({})]])
def test_an_unmeasured_model_gets_no_figures(history):
    assert transfer_metrics(history) == {}


def test_harder_rows_are_not_taken_for_forgetting():
    history = [entry({1: (None, 1.0)}, source="rows set aside"), entry({1: (0.7, 0.69), 2: (None, 0.9)})]
    assert transfer_metrics(history)["forgetting"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("source", "rows", "backward"),
    [("rows set aside", 40, -0.2), ("rows set aside", 30, -0.1), ("evaluation rows", 40, -0.1)],
)
def test_a_gap_is_bridged_only_on_the_same_stored_rows(source, rows, backward):
    last = entry({1: (0.7, 0.6), 2: (0.8, 0.7), 3: (0.0, 0.9)}, source, rows=rows)
    history = [entry({1: (None, 0.9)}, source), entry(None), last]
    assert transfer_metrics(history)["backward_transfer"] == pytest.approx(backward)


def test_other_measures_and_scores_that_are_no_numbers_are_left_out():
    history = [entry({1: (None, 5.0)}, measure="loss"), entry({1: (0.5, float("nan")), 2: (None, 0.9)})]
    assert accuracy_matrix(history) == {2: {2: 0.9}}
    assert transfer_metrics(history) == {"average_accuracy": 0.9}


@pytest.mark.parametrize("scores", [None, {1: (None, 0.8), 2: (None, 0.8)}])
def test_preparing_between_two_tasks_leaves_no_gap(scores):
    first, second = history_of([[0.9, 0], [0.8, 0.8]])
    history = [first, second, entry(scores, prepared=True), entry({1: (0.8, 0.7), 2: (0.8, 0.8), 4: (0, 1)})]
    assert transfer_metrics(history)["forgetting"] == pytest.approx(0.1)
