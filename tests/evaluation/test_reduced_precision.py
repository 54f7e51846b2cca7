import pytest
import torch

from hf_incremental.data import DatasetInputs
from hf_incremental.tasks import reduced_precision, task_type
from tests import tiny


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(reduced_precision, "LEAST_WORK", 0)
    monkeypatch.setattr(reduced_precision, "bfloat16_is_native", lambda: True)


def answers(model, threshold=None, allowed=True):
    rows = DatasetInputs(tiny.rows(tiny.FIRST + tiny.SECOND, 300), model, tiny.tokenizer())
    return list(zip(*task_type(model).answerer(threshold, allowed)(rows), strict=True))


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
@pytest.mark.parametrize("threshold", [None, 0.4])
def test_close_calls_are_decided_in_float32(any_size, monkeypatch, problem, threshold):
    model = tiny.classifier(num_labels=4, problem_type=problem, initializer_range=0.3)
    exact, exact_scores = answers(model, threshold, allowed=False)
    found, scores = answers(model, threshold)
    monkeypatch.setattr(reduced_precision, "SAFETY", -1.0)
    unchecked = answers(model, threshold)[0]
    # Several labels come likeliest first, and that order may change.
    same = [list(map(set, one)) if isinstance(one[0], list) else one for one in (exact, found, unchecked)]
    assert same[0] == same[1] != same[2]
    assert sum(ours != theirs for ours, theirs in zip(scores, exact_scores, strict=True)) > len(scores) / 2


def test_numbers_are_never_in_reduced_precision(any_size):
    model = tiny.classifier(num_labels=1)
    assert answers(model) == answers(model, allowed=False)


def test_little_work_is_never_in_reduced_precision():
    model = tiny.classifier()
    assert answers(model) == answers(model, allowed=False)


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
@pytest.mark.parametrize("threshold", [None, 0.0, 0.3, 0.8, 1.0])
def test_no_change_within_half_the_lead_alters_an_answer(problem, threshold):
    kind, logits = (
        task_type(tiny.classifier(id2label=dict(enumerate("abc")), problem_type=problem)),
        torch.randn(2000, 3),
    )
    moved = logits + 0.49 * kind.leads(logits, threshold).clamp(max=5)[:, None] * torch.randn_like(logits).sign()
    before, after = ([set(one or "") for one in kind.answers(values, threshold)[0]] for values in (logits, moved))
    assert before == after


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_cannot_run_in_bfloat16_runs_in_float32(any_size):
    model = tiny.classifier("deberta", pooler_hidden_size=48)
    assert answers(model) == answers(model, allowed=False)
