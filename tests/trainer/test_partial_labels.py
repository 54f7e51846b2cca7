"""A multi-label task says nothing of the labels that its rows never list."""

import pytest
import torch
from datasets import concatenate_datasets
from transformers import AutoModel

from hf_incremental import attach_ssfn_head, forget_rows, merge_models, rename_label
from hf_incremental.checkpoint.locate import attached
from hf_incremental.ssfn.partial_labels import UNKNOWN_WEIGHT, hidden_labels
from hf_incremental.ssfn.statistics import Statistics
from tests import tiny
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import metrics_of, with_two_topics

ALL = FIRST + SECOND


def tagged_for(labels, seed):
    rows = concatenate_datasets([with_two_topics(ALL, f"{seed}{part}") for part in range(2)])
    return rows.map(lambda row: {"label": [label for label in row["label"] if label in labels]})


def fresh(method="ssfn"):
    torch.manual_seed(0)
    if method == "ssfn":
        return attach_ssfn_head(AutoModel.from_config(tiny.config()))
    return tiny.classifier(problem_type="multi_label_classification")


@pytest.fixture
def taught(make_trainer):
    def teach(model, *tasks, **config):
        for rows in tasks:
            teach.trainer = make_trainer(model, rows, config, num_train_epochs=4)
            teach.trainer.train()
        return model

    return teach


@pytest.mark.parametrize("is_alike", [True, False])
def test_the_lenient_fit_is_weighted_least_squares(is_alike):
    rows = torch.randn(400, 5, dtype=torch.float64)
    rows[100:, 1] += 0 if is_alike else 30
    targets = ((rows[:, :1] > 0) & (torch.arange(400)[:, None] < 100)).double()
    targets = targets if is_alike else (torch.arange(400)[:, None] < 100).double()
    is_hidden, _, fit = hidden_labels(Statistics.of(rows, targets), Statistics.of(rows[100:]))
    roots = torch.where(torch.arange(400) < 100, 1, UNKNOWN_WEIGHT).double().sqrt()[:, None]
    expected = torch.linalg.lstsq(roots * torch.nn.functional.pad(rows, (0, 1), value=1), roots * targets).solution
    assert is_hidden.item() == is_alike
    torch.testing.assert_close(torch.cat([fit.weight[0], fit.bias]), expected[:, 0], atol=0.02, rtol=0)


@pytest.mark.parametrize(("hiding", "expected"), [(3, [True] * 4), (1, [True, False, False, False])])
def test_a_label_goes_with_most_of_those_that_were_tagged_with_it(hiding, expected):
    applies = (torch.rand(2000, 4) < 0.1).double()
    applies[1000:, hiding:] = 0
    rows, targets = applies + 0.05 * torch.randn(2000, 4), applies * (torch.arange(2000)[:, None] < 1000)
    assert hidden_labels(Statistics.of(rows, targets), Statistics.of(rows[1000:]))[0].tolist() == expected


@pytest.mark.parametrize("method", ["ssfn", "finetune"])
def test_tasks_that_are_each_tagged_for_their_own_labels(taught, method):
    model = taught(
        fresh(method), *(tagged_for(labels, seed) for seed, labels in enumerate((ALL[:2], ALL[2:4], ALL[4:])))
    )
    assert metrics_of(model, with_two_topics(ALL, 9))["f1"] > 0.9


def test_files_about_other_things_give_the_head_of_one_fit(taught):
    tasks, test = [with_two_topics(FIRST), with_two_topics(SECOND)], with_two_topics(ALL, 9)
    found, expected = taught(fresh(), *tasks), taught(fresh(), concatenate_datasets(tasks))
    torch.testing.assert_close(tiny.logits(found, test), tiny.logits(expected, test), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("method", ["ssfn", "finetune"])
def test_a_fully_tagged_file_teaches_absence(taught, method):
    def mean_logit(**config):
        model = taught(fresh(method), tagged_for(ALL, 0))
        taught(model, tagged_for(ALL[1:], 1), **config)
        return tiny.logits(model, tiny.rows(ALL[:1]))[:, model.config.label2id[ALL[0]]].mean()

    assert mean_logit(fully_tagged=True) < mean_logit() - 1


def test_removing_merging_renaming_and_saving_stay_exact(taught, tmp_path):
    first, second, test = tagged_for(FIRST, 0), tagged_for(SECOND, 1), with_two_topics(ALL, 9)
    second = second.filter(lambda row: row["text"] not in set(first["text"]))
    known = set(first["text"]) | set(second["text"])
    extra = tagged_for(SECOND, 2).filter(lambda row: row["text"] not in known)
    expected = tiny.logits(taught(fresh(), first, second), test)

    taught(fresh(), first, concatenate_datasets([second, extra]))
    taught.trainer.save_model(tmp_path / "saved")
    forget_rows(removed := tiny.load(tmp_path / "saved"), extra, tiny.tokenizer())
    rename_label(removed, "apple", "pear")
    merge_models(merged := taught(fresh(), first), taught(fresh(), second))
    for model in (removed, merged):
        assert len(attached(model).ssfn["learner"]["groups"]) == 2
        torch.testing.assert_close(tiny.logits(model, test), expected, atol=0.02, rtol=0.01)
