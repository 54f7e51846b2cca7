"""The exact update, against ridge regression on the rows themselves, and its invariances."""

import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load, save
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from hf_incremental.errors import CheckpointError, DataError, IncrementalError
from hf_incremental.ssfn.evidence import LeastSquares
from hf_incremental.ssfn.expansion import Expansion
from hf_incremental.ssfn.settings import MAX_LABELS, MULTI_LABEL, REGRESSION, SINGLE_LABEL, SSFNSettings
from hf_incremental.ssfn.updates import new_learner

pytestmark = pytest.mark.filterwarnings("error")


def taught(features, targets, problem_type=SINGLE_LABEL, **settings):
    learner = new_learner(SSFNSettings(**{"width": 24} | settings), problem_type)
    learner.add(features, targets)
    return learner


def reloaded(learner):
    copy = new_learner(learner.settings, learner.problem_type)
    copy.restore(load(save(learner.tensors())), json.loads(json.dumps(learner.metadata())))
    return copy


def assert_same_head(ours, theirs, features, atol=1e-7):
    (labels, head), (other_labels, other_head) = ours.solve(), theirs.solve()
    assert labels == other_labels
    assert ours.summary["depth"] == theirs.summary["depth"]
    assert_close(head(features), other_head(features), atol=atol, rtol=0)


def select(features, names, wanted):
    rows = [index for index, name in enumerate(names) if name in wanted]
    return features[rows], [names[index] for index in rows]


def test_solution_equals_ridge_regression_on_the_rows(blobs):
    features, _ = blobs()
    targets = torch.stack([features[:, 0].sin() + 5, 100 * features[:, 1].abs()], dim=1)
    _, head = taught(features, targets, REGRESSION, ridge=0.2, num_layers=2).solve()
    linear, *random = Expansion(8, 24, 2, 0)(features).split([8, 24, 24], dim=1)
    scaled = [linear / (8 * linear.var(0, correction=0)).sqrt()]
    scaled += [layer / layer.var(0, correction=0).sum().sqrt() for layer in random]
    nodes = torch.cat(scaled, dim=1).numpy()
    assert_close(head(features), torch.tensor(Ridge(alpha=0.2).fit(nodes, targets.numpy()).predict(nodes)))


def test_chosen_ridge_maximises_the_gaussian_likelihood_of_the_rows(blobs):
    nodes, _ = blobs(rows=60, inputs=20)
    targets = nodes[:, :1] + 2 * blobs(rows=60, inputs=1, labels=1, seed=1)[0]

    def likelihood(ridge):
        shape = torch.eye(60) + nodes @ nodes.T / ridge
        noise = (targets.T @ torch.linalg.solve(shape, targets)).item() / 60
        return torch.distributions.MultivariateNormal(torch.zeros(60).double(), noise * shape).log_prob(targets[:, 0])

    best = max(torch.logspace(-2, 4, 200).tolist(), key=likelihood)
    chosen = LeastSquares.of(nodes, targets).best_ridge()
    assert chosen == pytest.approx(best, rel=0.15)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-7), (torch.float32, 5e-3)])
@pytest.mark.parametrize("problem_type", [SINGLE_LABEL, MULTI_LABEL, REGRESSION])
def test_any_order_and_split_gives_the_same_head(blobs, problem_type, dtype, atol):
    features, names = blobs(rows=5000)
    features = features.to(dtype)
    targets = {
        SINGLE_LABEL: names,
        MULTI_LABEL: [[name, "high"] if row[0] > 0 else [] for name, row in zip(names, features, strict=True)],
        REGRESSION: features[:, :2].sin().tolist(),
    }[problem_type]
    order = sorted(range(5000), key=names.__getitem__, reverse=True)
    learner = taught(features[order[:1]], [targets[order[0]]], problem_type, width=150)
    for task in pairwise([1, 8, 2500, 5000]):
        learner = reloaded(learner)
        for batch in torch.tensor(order[slice(*task)]).split(700):
            learner.add(features[batch], [targets[row] for row in batch])
    assert_same_head(learner, taught(features, targets, problem_type, width=150), features[:200], atol)


def test_stored_state_does_not_grow_with_the_rows(blobs):
    few, many = (save(taught(*blobs(rows=rows)).tensors()) for rows in (20, 3000))
    assert len(few) == len(many) < 0.6 * 8 * (8 + 4 * 24) ** 2


@pytest.mark.parametrize("update", ["exact", "lwf"])
@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_the_scale_of_the_features_does_not_matter(blobs, update, scale):
    features, names = blobs()
    (_, head), (_, scaled) = (taught(features * factor, names, update=update).solve() for factor in (1, scale))
    assert_close(scaled(features * scale), head(features), atol=1e-6, rtol=0)


def test_columns_in_other_units_and_constant_columns_are_harmless(blobs):
    features, names = blobs(spread=0.4)
    features = torch.cat([features * torch.logspace(-6, 6, 8), torch.full((240, 1), 0.1), torch.zeros(240, 1)], dim=1)
    labels, head = taught(features[:160], names[:160]).solve()
    wrong = [labels[index] != name for index, name in zip(head(features[160:]).argmax(1), names[160:], strict=True)]
    assert sum(wrong) <= 4


def test_depth_follows_the_task_and_the_cost_never_rises(blobs):
    features, _ = blobs(rows=400, labels=1)
    noise = 0.1 * blobs(rows=400, labels=1, inputs=1, seed=1)[0]
    linear = taught(features, features[:, :1] + noise, REGRESSION)
    curved = taught(features, (features[:, :1] / features.norm(dim=1, keepdim=True)).abs(), REGRESSION)
    for learner in (linear, curved):
        learner.solve()
        assert all(later <= earlier for earlier, later in pairwise(learner.summary["costs"]))
    assert linear.summary["depth"] == 0
    assert curved.summary["depth"] >= 2


def test_very_many_inputs_are_projected(blobs):
    features, names = blobs(rows=60, inputs=5000, spread=3)
    labels, head = taught(features[:40].float(), names[:40], num_layers=0, ridge=1.0).solve()
    assert head.weight.shape == (4, 2048)
    assert [labels[index] for index in head(features[40:]).argmax(1)] == names[40:]


def test_a_label_with_few_rows_is_not_drowned(blobs):
    options = {"labels": 8, "inputs": 24, "spread": 1.3}
    features, names = blobs(rows=2400, **options)
    learner = taught(*select(features, names, set(names) - {"label0"}))
    learner.add(*(part[:5] for part in select(features, names, {"label0"})))
    labels, head = learner.solve()
    features, names = blobs(rows=2400, seed=1, **options)
    right = head(features).argmax(1) == torch.tensor([labels.index(name) for name in names])
    small = torch.tensor([name == "label0" for name in names])
    assert right[small].double().mean() > 0.5
    assert right[~small].double().mean() > 0.9


def test_stray_labels_leave_a_large_one_its_rows():
    names = [f"stray{at % 5}" for at in range(15)] + ["large"] * 1000
    labels, head = taught(torch.randn(len(names), 24), names, width=128).solve()
    assert (head(torch.randn(500, 24)).argmax(1) == labels.index("large")).double().mean() > 0.95


@pytest.mark.parametrize(("labels", "spread"), [(2, 4.0), (2, 1.5), (6, 0.9)])
def test_confidence_matches_accuracy_on_unseen_rows(blobs, labels, spread):
    features, names = blobs(rows=6000, labels=labels, spread=spread)
    outputs, head = taught(features[:2000], names[:2000]).solve()
    confidence, predicted = head(features[2000:]).softmax(1).max(1)
    right = predicted == torch.tensor([outputs.index(name) for name in names[2000:]])
    assert abs(confidence.mean() - right.double().mean()) < 0.04


def test_multi_label_probabilities_match_frequencies(blobs):
    features, _ = blobs(rows=6000, labels=1, spread=1)
    truth = features[:, :2] - features[:, :2].mean(0) + blobs(rows=6000, labels=1, inputs=2, seed=1)[0] > 0.2
    names = [[name for name, present in zip("ab", row, strict=True) if present] for row in truth]
    _, head = taught(features[:2000], names[:2000], MULTI_LABEL).solve()
    probabilities = head(features[2000:]).sigmoid()
    for low in (0, 1 / 3, 2 / 3):
        chosen = (low < probabilities) & (probabilities <= low + 1 / 3)
        assert abs(probabilities[chosen].mean() - truth[2000:][chosen].double().mean()) < 0.07


def test_merging_counts_a_shared_base_once(blobs):
    features, names = blobs()
    base = taught(*select(features, names, {"label0"}))
    ours, theirs = reloaded(base), reloaded(base)
    ours.add(*select(features, names, {"label3"}))
    theirs.add(*select(features, names, {"label1", "label2"}))
    ours.merge(theirs, base)
    assert_same_head(ours, taught(features, names), features)


def test_merging_matches_labels_by_name(blobs):
    features, names = blobs()
    ours, theirs = taught(*select(features[:100], names[:100], {"label3"})), taught(features[100:], names[100:])
    ours.add(*select(features[:100], names[:100], {"label0", "label1", "label2"}))
    assert ours.labels != theirs.labels
    ours.merge(theirs)
    assert_same_head(ours, taught(features, names), features)


def test_merging_keeps_each_side_s_decision_on_retired_labels(blobs):
    features, names = blobs()
    base = taught(features, names)
    base.retire("label0")
    base.retire("label1")
    ours, theirs = reloaded(base), reloaded(base)
    ours.add(*select(*blobs(seed=1), {"label0"}))
    theirs.retire("label2")
    ours.merge(theirs, base)
    assert ours.solve()[0] == ["label0", "label3"]


@pytest.mark.parametrize("settings", [{"seed": 1}, {"width": 25}, {"update": "lwf"}])
def test_heads_on_other_layers_do_not_merge(blobs, settings):
    with pytest.raises(IncrementalError, match=r"same targets and random layers|keeps weights only"):
        taught(*blobs()).merge(taught(*blobs(), **settings))


def test_removing_rows_undoes_them_and_drops_an_emptied_label(blobs):
    features, names = blobs()
    learner = reloaded(taught(features, names))
    kept, kept_names = select(features, names, {"label0", "label1", "label3"})
    learner.remove(*select(features, names, {"label2"}))
    learner.remove(kept[:50], kept_names[:50])
    assert_same_head(learner, taught(kept[50:], kept_names[50:]), features)


@pytest.mark.parametrize(
    ("seed", "rows", "rename", "message"),
    [(1, 3, None, "not among those"), (0, 1, "other", "more rows of 'other'"), (0, 40, None, "one must remain")],
)
def test_a_refused_removal_changes_nothing(blobs, seed, rows, rename, message):
    learner = taught(*blobs(rows=40))
    features, names = blobs(rows=40, seed=seed)
    learner.remove(features[:rows], [rename or name for name in names[:rows]])
    with pytest.raises(DataError, match=message):
        learner.solve()
    assert_same_head(learner, taught(*blobs(rows=40)), features)


@pytest.mark.parametrize("update", ["exact", "lwf"])
def test_retiring_and_renaming_leave_the_scores_alone(blobs, update):
    features, names = blobs()
    learner = taught(features, names, update=update, num_layers=1)
    before = learner.solve()[1](features)
    learner.retire("label1")
    learner.rename("label0", "zebra")
    labels, head = learner.solve()
    assert labels == ["label2", "label3", "zebra"]
    assert_close(head(features), before[:, [2, 3, 0]])
    learner.add(*select(features, names, {"label1"}))
    assert "label1" in learner.solve()[0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda learner: learner.retire("c"), "one of the head's labels"),
        (lambda learner: [learner.retire(label) for label in "ab"], "at least one label"),
        (lambda learner: learner.rename("a", "b"), "a label already"),
        (lambda learner: learner.add(torch.ones(1, 3), ["a"]), r"shape \(1, 2\)"),
        (lambda learner: learner.add(torch.ones(2, 2), ["a"]), "a row for each target"),
        (lambda learner: learner.add(torch.full((1, 2), torch.nan), ["a"]), "finite"),
        (lambda learner: learner.add(torch.ones(1, 2), [3]), "a label's name"),
        (lambda learner: learner.add(torch.ones(MAX_LABELS + 1, 2), [*map(str, range(MAX_LABELS + 1))]), "at most"),
        (lambda learner: learner.reconfigure(SSFNSettings(num_layers=5)), "at most 4 layers"),
        (lambda learner: learner.reconfigure(SSFNSettings(update="lwf")), "cannot go on"),
        (lambda _: SSFNSettings(width=10**6), "nodes at once"),
        (lambda _: taught(torch.eye(2), ["a", "b"], width=8000), "nodes at once"),
        (lambda _: taught(torch.eye(2), [1.0, torch.nan], REGRESSION), "finite"),
        (lambda _: taught(torch.eye(2), [1.0, 2.0], REGRESSION).add(torch.eye(2), torch.eye(2)), "1 regression"),
        (lambda _: taught(torch.eye(2), ["ab", "cd"], MULTI_LABEL), "a list of label names"),
        (lambda _: new_learner(SSFNSettings()).solve(), "there are none"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(IncrementalError, match=message):
        mistake(taught(torch.eye(2), ["a", "b"]))


def test_damaged_statistics_are_refused(blobs):
    learner = taught(*blobs())
    tensors = learner.tensors()
    tensors["scatter"] = tensors["scatter"][:-1]
    with pytest.raises(CheckpointError, match="shapes"):
        new_learner(learner.settings).restore(tensors, learner.metadata())
