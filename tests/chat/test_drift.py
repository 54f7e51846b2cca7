import pytest
import torch

from hf_incremental.data.decoding import likeliest
from hf_incremental.evaluation.drift import CHANGED, Movement


@pytest.mark.parametrize(("token", "logit", "is_changed"), [(99, 9, True), (2, 9, True), (1, 9, False), (99, 7, False)])
def test_an_answer_has_changed_if_it_opens_with_a_token_that_was_unlikely(token, logit, is_changed):
    before = -torch.arange(100.0).repeat(24, 1) / 10
    before[:, :2] = torch.tensor([8, 7.5])
    after = before.clone()
    after[0, token] = logit
    found = Movement.of(after, *likeliest(before))
    assert found.is_changed == is_changed and 0 < found.divergence < CHANGED
