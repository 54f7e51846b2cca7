import pytest
import torch
from torch.distributions import Bernoulli, Categorical, kl_divergence

from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.distillation.losses import feature_metric, sigmoid_divergence, softmax_divergence


@pytest.mark.parametrize(("divergence", "law"), [(softmax_divergence, Categorical), (sigmoid_divergence, Bernoulli)])
def test_logit_distillation_is_the_divergence_at_temperature_2(divergence, law):
    logits, previous = torch.randn(2, 5, 3)
    expected = 4 * kl_divergence(law(logits=previous / 2), law(logits=logits / 2)).mean()
    torch.testing.assert_close(divergence(logits, previous), expected)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_feature_distillation_is_a_share_of_the_variance_at_any_scale(scale):
    labels = torch.arange(4).repeat(500)
    features = scale * (torch.randn(2000, 8) * torch.arange(1, 9) + 3 * torch.randn(4, 8)[labels])
    moves = (features - features.mean(0)) @ feature_metric(LabelStatistics.empty(8).add(features, labels))
    assert moves.square().sum(1).mean().item() == pytest.approx(1, rel=0.01)
