import pytest
import torch

from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.distillation.losses import FeatureDistillation, LogitDistillation


def test_logit_distillation_is_the_divergence_over_old_labels():
    head, previous, features = torch.nn.Linear(4, 3), torch.randn(5, 4), torch.randn(2, 4)
    penalty = LogitDistillation(previous, head, torch.tensor([0, 1]))
    teacher = (head(previous[[3, 1]])[:, :2] / 2).softmax(1).detach()
    head.weight.data += torch.randn(3, 4)
    student = (head(features)[:, :2] / 2).softmax(1)
    torch.testing.assert_close(penalty([3, 1], features), 4 * (teacher * (teacher / student).log()).sum(1).mean())


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_feature_distillation_is_a_share_of_the_variance_at_any_scale(scale):
    labels = torch.arange(4).repeat(500)
    features = scale * (torch.randn(2000, 8) * torch.arange(1, 9) + 3 * torch.randn(4, 8)[labels])
    penalty = FeatureDistillation(features, LabelStatistics.empty(8).add(features, labels), torch.device("cpu"))
    positions = list(range(2000))
    assert penalty(positions, features) == 0
    assert penalty(positions, features.mean(0).expand(2000, 8)).item() == pytest.approx(1, rel=0.01)
