"""The paper's closed forms, against numerical solvers of the problems that they claim to solve."""

import hashlib
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.testing import assert_close

from hf_incremental.ssfn import lwf, network

RIDGE, FACTOR = 0.3, 4.0


def normal(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def argmin(cost, shape, **options):
    def value_and_gradient(flat):
        point = torch.tensor(flat.reshape(shape), requires_grad=True)
        value = cost(point)
        value.backward()
        return value.item(), point.grad.numpy().ravel()

    start = np.zeros(np.prod(shape))
    found = minimize(value_and_gradient, start, jac=True, method="SLSQP", options={"ftol": 1e-14}, **options)
    return torch.tensor(found.x.reshape(shape))


def squared(matrix):
    return matrix.square().sum()


@pytest.fixture
def task(blobs):
    inputs, names = blobs(rows=200, spread=1.2)
    return inputs, torch.nn.functional.one_hot(torch.tensor([int(name[-1]) for name in names])).double()


def fit(inputs, targets, rule=None, num_layers=2, width=20):
    rule = rule or partial(network.ridge_output, ridge=RIDGE)
    return network.fit_network(inputs, targets, rule, num_layers=num_layers, width=width, seed=0)


def adapt(old, inputs, targets, num_layers, factor=FACTOR, returning=(False, False)):
    options = {"forgetting_factor": factor, "num_layers": num_layers, "width": 20, "seed": 0}
    return lwf.adapt_network(*old, inputs, targets, torch.tensor(returning), ridge_for=lambda _: RIDGE, **options)


@pytest.mark.parametrize("rows", [4, 30])
def test_ridge_form_minimises_equation_7(rows):
    y, t = normal(rows, 6, seed=0), normal(rows, 2, seed=1)
    expected = argmin(lambda o: squared(t - y @ o.T) + RIDGE * squared(o), (2, 6))
    assert_close(network.ridge_output(y, t, RIDGE), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("scale", "bound_is_reached"), [(0.05, True), (1.0, False)])
def test_constrained_form_minimises_equation_4(scale, bound_is_reached):
    y, t = scale * normal(30, 6, seed=0), normal(30, 2, seed=1)
    bound = {"type": "ineq", "fun": lambda o: 4 - o @ o, "jac": lambda o: -2 * o}
    output = network.constrained_output(y, t)
    assert_close(output, argmin(lambda o: squared(t - y @ o.T), (2, 6), constraints=bound), atol=1e-5, rtol=0)
    assert (float(squared(output)) == pytest.approx(4)) == bound_is_reached


def test_a_layer_carries_the_previous_scores_through_unchanged():
    y, output = normal(9, 5, seed=0), normal(3, 5, seed=1)
    layer = network.next_layer(y, output, normal(7, 5, seed=2))
    assert layer.shape == (9, 2 * 3 + 7)
    assert (layer >= 0).all()
    assert_close(layer @ network.pass_through(3, layer).T, y @ output.T)


def test_cost_never_rises_with_depth_under_the_norm_bound(task):
    inputs, targets = task
    outputs, randoms = fit(inputs, targets, network.constrained_output, num_layers=8)
    costs = [squared(targets - network.network_scores(inputs, outputs[: n + 1], randoms[:n])) for n in range(9)]
    assert all(later <= earlier + 1e-9 for earlier, later in pairwise(costs))
    assert costs[-1] < 0.8 * costs[0]


def test_the_network_grows_only_as_far_as_the_task_needs():
    inputs = normal(600, 6, seed=0)
    rule = partial(network.ridge_output, ridge=0.01)
    _, linear = fit(inputs, inputs[:, :1] + 0.001 * normal(600, 1, seed=1), rule, num_layers=None, width=400)
    _, curved = fit(inputs, (inputs[:, :1] * inputs[:, 1:2]).sign(), rule, num_layers=None, width=400)
    assert 1 == len(linear) < len(curved) < network.MAX_LAYERS
    assert len(linear[0]) < len(curved[0])


def test_random_matrices_follow_their_published_recipe():
    """Stored heads draw them again, so a change here would break every checkpoint."""
    expected = [(byte - 127.5) / 128 for byte in hashlib.shake_128(b"7/2").digest(6)]
    assert network.draw_random(2, 3, seed=7, layer=2).flatten().tolist() == expected


def test_equations_11_and_12_minimise_equation_8():
    y, t, previous = normal(30, 5, seed=0), normal(30, 2, seed=1), normal(3, 5, seed=2)

    def cost(stacked):
        old, new = stacked[:3], stacked[3:]
        penalty = RIDGE * (squared(old) + FACTOR * squared(new))
        return squared(t - y @ new.T) + FACTOR * squared(y @ (previous - old).T) + penalty

    closed = torch.cat([lwf.old_output(y, previous, RIDGE, FACTOR), lwf.new_output(y, t, RIDGE, FACTOR)])
    assert_close(closed, argmin(cost, (5, 5)), atol=1e-5, rtol=0)


def test_a_returning_label_minimises_both_costs():
    y, t, previous = normal(30, 5, seed=0), normal(30, 2, seed=1), normal(2, 5, seed=2)

    def cost(o):
        return squared(t - y @ o.T) + FACTOR * squared(y @ (previous - o).T) + RIDGE * (1 + FACTOR) * squared(o)

    assert_close(lwf.returning_output(y, t, previous, RIDGE, FACTOR), argmin(cost, (2, 5)), atol=1e-5, rtol=0)


def test_both_limits_of_the_forgetting_factor():
    y, t, previous = normal(30, 5, seed=0), normal(30, 2, seed=1), normal(2, 5, seed=2)
    least_squares = torch.linalg.lstsq(y, t).solution.T
    assert_close(lwf.new_output(y, t, RIDGE, 1e-12), least_squares)
    assert_close(lwf.old_output(y, previous, RIDGE, 1e-12), torch.zeros_like(previous))
    assert_close(lwf.new_output(y, t, RIDGE, 1e12), torch.zeros_like(least_squares))
    assert_close(lwf.old_output(y, previous, RIDGE, 1e12), previous)


@pytest.mark.parametrize("num_layers", [0, 1, 2, 5])
def test_a_huge_forgetting_factor_keeps_the_old_network_at_any_new_depth(task, num_layers):
    inputs, targets = task
    old = outputs, randoms = fit(inputs, targets[:, :2])
    adapted = adapt(old, inputs, targets, num_layers, factor=1e8)
    shared = min(num_layers, 2)
    scores = network.network_scores(inputs, *adapted)
    assert len(adapted[1]) == num_layers
    expected = network.network_scores(inputs, outputs[: shared + 1], randoms[:shared])
    assert_close(scores[:, :2], expected, atol=1e-3, rtol=0)


def test_new_labels_add_nodes_that_the_kept_random_matrices_ignore(task):
    inputs, targets = task
    old = fit(inputs, targets[:, :2])
    _, randoms = adapt(old, inputs, targets, num_layers=3)
    new_nodes = [2, 3, 6, 7]
    assert torch.equal(randoms[0], old[1][0])
    assert torch.equal(randoms[1][:, [n for n in range(28) if n not in new_nodes]], old[1][1])
    assert not randoms[1][:, new_nodes].any()
    assert randoms[2][:, new_nodes].all()


def test_only_a_returning_label_learns_from_its_new_rows(task):
    inputs, targets = task
    old = fit(inputs, torch.zeros(len(inputs), 2, dtype=torch.float64))
    scores = network.network_scores(inputs, *adapt(old, inputs, targets, 2, factor=0.1, returning=(True, False)))
    assert scores[targets[:, 0] == 1, 0].mean() > 0.5
    assert not scores[:, 1].any()
