"""A label with a handful of rows can be predicted beside one with thousands."""

import torch
from datasets import concatenate_datasets

from hf_incremental.strategies.alignment.softmax import aligned_head
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from tests import tiny


def test_the_head_finds_unseen_rows_of_a_label_of_three():
    mean = torch.full((64,), 0.7)
    features = torch.cat([torch.randn(5000, 64), mean + torch.randn(3, 64)])
    weight, bias = aligned_head(LabelStatistics.empty(64).add(features, (torch.arange(5003) >= 5000).long()), 0)
    common, rare = (
        ((centre + torch.randn(1000, 64)) @ weight.T + bias).argmax(1).float().mean() for centre in (0, mean)
    )
    assert common < 0.05 and rare > 0.85


def test_the_encoder_does_not_learn_three_exceptions_by_heart(make_trainer):
    model, rows = tiny.classifier(), concatenate_datasets([tiny.rows(["apple"], 300), tiny.rows(["boat"], 3)])
    assert make_trainer(model, rows).train().global_step == 0
    assert tiny.accuracy(model, ["apple", "boat"]) > 0.85
