import pytest
import torch
from sklearn.cluster import KMeans

from hf_incremental import BorderControl, FractionalDataRetention
from hf_incremental.strategies.replay.clusters import k_means
from hf_incremental.strategies.replay.default_mix import CoreAndBorder
from hf_incremental.strategies.replay.selection import Candidates, RandomRows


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


@pytest.mark.parametrize("seed", range(3))
def test_k_means_is_as_good_as_scikit_learns(seed):
    torch.manual_seed(seed)
    features, weights = torch.randn(400, 6) + 3 * torch.randn(12, 6).repeat(34, 1)[:400], 5 * torch.rand(400)
    clusters, distances = k_means(features, weights, 8, torch.Generator().manual_seed(seed))
    for cluster in range(8):
        rows, own = features[clusters == cluster].double(), weights[clusters == cluster, None]
        expected = (rows - (own * rows).sum(0) / own.sum()).square().sum(1)
        torch.testing.assert_close(distances[clusters == cluster].double(), expected, atol=1e-4, rtol=1e-4)
    best = KMeans(8, n_init=10, random_state=0).fit(features, sample_weight=weights).inertia_
    assert distances @ weights < 1.2 * best


@pytest.mark.parametrize("distinct", [1, 5, 2000])
def test_fdr_of_many_places_fills_them_all(distinct):
    features = torch.randn(distinct, 4).repeat(2000 // distinct, 1)
    for count in (33, 200, 1999):
        kept = FractionalDataRetention(count).select(candidates(features))
        assert len(kept.unique()) == len(kept) == count


def test_fdr_of_many_places_covers_the_rows_as_k_means_does():
    features = torch.cat([torch.randn(1500, 3), 10 + 0.3 * torch.randn(500, 3)])
    centres = torch.from_numpy(KMeans(200, n_init=1, random_state=0).fit(features).cluster_centers_).float()
    ours, theirs = FractionalDataRetention(200).select(candidates(features)), torch.cdist(centres, features).argmin(1)
    gaps = [torch.cdist(features, features[kept]).amin(1).mean() for kept in (ours, theirs, torch.randperm(2000)[:200])]
    assert gaps[0] < min(1.1 * gaps[1], gaps[2])
