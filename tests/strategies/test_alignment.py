import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from hf_incremental.strategies.alignment.softmax import aligned_head
from hf_incremental.strategies.alignment.statistics import LabelStatistics


def clusters(rows, width=40, labels=8):
    """Each label spreads along a few directions of its own."""
    fixed = torch.Generator().manual_seed(1)
    means, spreads = torch.randn(labels, width, generator=fixed), torch.randn(labels, 3, width, generator=fixed)
    ids = torch.arange(rows) % labels
    return 0.4 * means[ids] + (torch.randn(rows, 1, 3) @ spreads[ids])[:, 0] + 0.3 * torch.randn(rows, width) + 5, ids


@pytest.mark.parametrize("seed", range(3))
def test_any_split_of_the_rows_gives_their_means_and_scatter(seed):
    torch.manual_seed(seed)
    features, labels = clusters(600)
    statistics = LabelStatistics.empty(40)
    for part in torch.randperm(600).split([1, 9, 290, 300]):
        statistics = statistics.add(features[part], labels[part])
    means = torch.stack([features[labels == label].mean(0) for label in range(8)])
    scatter = sum(torch.outer(row, row) for row in (features - means[labels]).double())
    assert statistics.counts.tolist() == [75] * 8
    torch.testing.assert_close(statistics.means, means)
    torch.testing.assert_close(statistics.scatter().double(), scatter, atol=0.02, rtol=1e-4)
    assert torch.linalg.eigvalsh(statistics.residual).min() > -1e-2


def test_statistics_follow_an_affine_drift():
    features, labels = clusters(20000)
    moved = features @ (torch.eye(40) + 0.05 * torch.randn(40, 40)) + 1
    carried = LabelStatistics.empty(40).add(features, labels).drift_compensated(features, moved)
    expected = LabelStatistics.empty(40).add(moved, labels)
    torch.testing.assert_close(carried.means, expected.means, atol=0.02, rtol=0)
    assert (carried.scatter() - expected.scatter()).norm() < 0.01 * expected.scatter().norm()


@pytest.mark.parametrize(("scale", "has_bias"), [(1.0, True), (1e-3, True), (1e3, True), (1.0, False)])
def test_the_head_matches_a_regression_on_the_rows_themselves(scale, has_bias):
    (features, labels), (test, truth) = clusters(2000), clusters(4000)
    weight, bias = aligned_head(LabelStatistics.empty(40).add(scale * features, labels), 0, has_bias)
    probabilities = (scale * test @ weight.T + bias).softmax(1)
    found = (probabilities.argmax(1) == truth).float().mean()
    assert has_bias or not bias.any()
    assert found > LogisticRegression(max_iter=2000).fit(features - 5, labels).score(test - 5, truth) - 0.02
    assert found > LinearDiscriminantAnalysis().fit(features, labels).score(test, truth) - 0.02
    assert 0.85 < probabilities.max(1).values.mean() <= found
