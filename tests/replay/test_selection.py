import pytest
import torch

from hf_incremental import BorderControl, FractionalDataRetention
from hf_incremental.replay.default_mix import CoreAndBorder
from hf_incremental.replay.selection import Candidates, RandomRows


def candidates(features, labels=None, errors=None, weights=None):
    count = len(features)
    return Candidates(
        features,
        torch.rand(count) if errors is None else errors,
        torch.zeros(count, dtype=torch.long) if labels is None else labels,
        torch.ones(count) if weights is None else weights,
    )


@pytest.mark.parametrize("rule", [FractionalDataRetention, BorderControl, CoreAndBorder, RandomRows])
@pytest.mark.parametrize("budget", [1, 2, 5, 10])
def test_each_label_fills_its_budget_with_different_rows(rule, budget):
    sizes = torch.tensor([1, 4, 11, 40])
    labels = torch.arange(4).repeat_interleave(sizes)[torch.randperm(56)]
    features = torch.randn(56, 3)
    features[labels == 2] = 1.0
    rows = candidates(features, labels)
    kept = rule(budget).select(rows)
    assert len(kept.unique()) == len(kept)
    assert labels[kept].bincount().tolist() == sizes.clamp(max=budget).tolist()
    assert torch.equal(kept, rule(budget).select(rows))


def test_fdr_keeps_the_row_nearest_to_each_clusters_centre():
    blobs = torch.randn(3, 20, 2) + torch.tensor([[0.0, 0], [50, 0], [0, 50]])[:, None]
    nearest = [20 * index + int((blob - blob.mean(0)).norm(dim=1).argmin()) for index, blob in enumerate(blobs)]
    assert sorted(FractionalDataRetention(3).select(candidates(blobs.flatten(0, 1))).tolist()) == nearest


def test_fdr_as_published_keeps_a_fraction_of_each_label():
    labels = torch.arange(3).repeat_interleave(torch.tensor([200, 50, 2]))
    kept = FractionalDataRetention(fraction=0.1).select(candidates(torch.randn(252, 2), labels))
    assert labels[kept].bincount().tolist() == [20, 5, 1]


def test_a_stored_row_counts_for_the_rows_it_stands_for():
    features = torch.tensor([[0.0], [9.0], [10.0], [11.0]])
    rule = FractionalDataRetention(1)
    assert rule.select(candidates(features)).tolist() == [1]
    assert rule.select(candidates(features, weights=torch.tensor([30.0, 1, 1, 1]))).tolist() == [0]


@pytest.mark.parametrize("seed", range(3))
def test_border_control_as_published(seed):
    torch.manual_seed(seed)
    rows = candidates(torch.randn(60, 4), torch.randint(3, (60,)))
    expected = sorted(range(60), key=lambda row: -rows.errors[row])[:5]
    for border in expected[:5]:
        others = [row for row in range(60) if row not in expected]
        expected.append(max(others, key=lambda row: (rows.features[row] - rows.features[border]).norm()))
    assert BorderControl(top_k=5).select(rows).tolist() == expected


def test_the_default_takes_border_rows_but_not_likely_wrong_labels():
    errors = torch.full((200,), 0.01)
    errors[[7, 8, 9]] = torch.tensor([0.4, 0.3, 0.99])
    kept = CoreAndBorder(10).select(candidates(torch.randn(200, 2), errors=errors)).tolist()
    assert {7, 8} <= set(kept)
    assert 9 not in kept[8:]
