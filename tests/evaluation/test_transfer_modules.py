import evaluate
import pytest

from hf_incremental import AverageAccuracy, BackwardTransfer, Forgetting, ForwardTransfer
from tests.histories import entry, history_of

HISTORY = history_of([[0.9, 0.2, 0.0], [1.0, 0.8, 0.4], [0.7, 0.8, 0.9]])
FIGURES = {"average_accuracy": 0.8, "backward_transfer": -0.1, "forward_transfer": 0.3, "forgetting": 0.15}
METRICS = [AverageAccuracy, BackwardTransfer, ForwardTransfer, Forgetting]


@pytest.mark.parametrize(("metric", "name"), list(zip(METRICS, FIGURES, strict=True)))
def test_each_metric_gives_its_own_figure(metric, name):
    assert metric().compute(history=HISTORY) == {name: pytest.approx(FIGURES[name])}


def test_they_combine_and_can_be_used_again():
    together = evaluate.combine([metric() for metric in METRICS])
    assert together.compute(history=HISTORY) == pytest.approx(FIGURES)
    together.add(history=HISTORY[0])
    together.add_batch(history=HISTORY[1:])
    assert together.compute() == pytest.approx(FIGURES)


@pytest.mark.parametrize("history", [[], [entry(None)]])
def test_what_was_not_measured_has_no_key(history):
    assert AverageAccuracy().compute(history=history) == {}
