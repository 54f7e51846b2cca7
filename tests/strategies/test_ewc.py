import copy

import pytest
import torch

from hf_incremental.checkpoint.locate import find_state
from hf_incremental.data.decoding import divergence, likeliest
from hf_incremental.strategies.adaptive.schedule import SHARE_RANGE, Adaptation, excess, fair_excess
from hf_incremental.strategies.distillation.token_losses import merged
from hf_incremental.strategies.ewc.penalty import ElasticPenalty
from hf_incremental.strategies.fisher.importance import Importance
from tests import tiny


def test_the_gradient_is_that_of_equation_1():
    model = torch.nn.Linear(4, 3)
    old, fisher = copy.deepcopy(model), {"weight": torch.rand(2, 4), "bias": torch.rand(2)}
    penalty = ElasticPenalty(model, fisher, strength=7.0)
    torch.nn.init.normal_(model.weight)
    penalty.add_gradient(scale=2.0)
    written_out = 7.0 / 2 * (fisher["weight"] * (model.weight - old.weight)[:2] ** 2).sum()
    torch.testing.assert_close(model.weight.grad, 2.0 * torch.autograd.grad(written_out, model.weight)[0])


def test_ewc_holds_the_important_weights(make_trainer, first_task):
    start = tiny.load(first_task)
    importance = Importance(find_state(start).importance)

    def penalty(strength):
        model, config = tiny.load(first_task), {"protect": "ewc", "ewc_lambda": strength, "distill": "none"}
        trainer = make_trainer(model, tiny.rows(tiny.SECOND), config, num_train_epochs=4)
        trainer.train()
        moves = {name: value - start.get_parameter(name) for name, value in model.bert.named_parameters("bert")}
        return sum(float((importance[name] * move.detach() ** 2).sum()) for name, move in moves.items())

    # Over eight seeds, the default λ leaves from a third to two thirds.
    assert penalty(None) < penalty(0.0) / 1.5


def test_adaptation_settles_where_the_allowed_amount_is_forgotten():
    state = Adaptation()
    for _ in range(30):
        state = state.after(excess(forgotten=(50 / state.strength) ** 0.5, allowed=1.0))
    assert state.strength == pytest.approx(50, rel=0.01)
    assert 0.5 < state.share <= SHARE_RANGE[1]


def test_protection_eases_when_it_costs_the_new_task():
    assert fair_excess(forgotten=1.0, gain=0.5, best_gain=0.5) == 1
    assert fair_excess(forgotten=1.0, gain=0.3, best_gain=0.5) == -1


@pytest.mark.parametrize("vocabulary", [20, 500])
def test_the_divergence_is_the_exact_one_or_a_close_lower_bound(vocabulary):
    previous = 3 * torch.randn(30, vocabulary)
    present = previous + torch.randn_like(previous)
    exact = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=one) for one in (previous, present))
    )
    found = divergence(present, *likeliest(previous))
    assert (found <= exact + 1e-4).all()
    assert found.sum() > (0.999 if vocabulary == 20 else 0.9) * exact.sum()


def test_merged_logits_add_up_the_probabilities():
    logits, others = torch.randn(50, 6), (torch.rand(50, 6) < 0.4) & (torch.arange(6) != 2)
    expected = logits.softmax(1)
    expected[:, 2] += (expected * others).sum(1)
    torch.testing.assert_close(merged(logits, 2, others).softmax(1), expected * ~others)
