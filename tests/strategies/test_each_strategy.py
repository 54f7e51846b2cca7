"""Each strategy against the same task at the same settings without it."""

import copy
import json
import tempfile
from functools import cache
from statistics import fmean

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from transformers import Trainer

from hf_incremental.checkpoint.locate import attach
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.pseudo_rehearsal.strategy import ModelInversion, RandomReplay
from tests import tiny
from tests.conftest import _trainer
from tests.strategies import hard
from tests.strategies.hard import NEW, OLD
from tests.trainer.test_task_types import as_stock, metrics_of, scored

ONLY_ALIGNMENT = {"replay": "none", "distill": "none"}
LONG = {"learning_rate": 1e-2, "num_train_epochs": 25, "per_device_train_batch_size": 32}


def train(model, rows, config, **args):
    with tempfile.TemporaryDirectory() as folder:
        _trainer(folder, model, rows, config, **LONG | {"lr_scheduler_type": "constant"} | args).train()
    return model


@cache
def first(seed, replay="{}"):
    args = {"num_train_epochs": 8, "per_device_train_batch_size": 16, "lr_scheduler_type": "linear"}
    return train(hard.model(seed), hard.rows(OLD), json.loads(replay), **args)


@cache
def _scores(config, seeds, learning_rate):
    config = json.loads(config)
    replay = json.dumps({key: value for key, value in config.items() if key.startswith(("replay", "fdr", "border"))})
    starts = (first(seed, "{}" if config.get("replay") == "none" else replay) for seed in range(seeds))
    models = [train(copy.deepcopy(start), hard.rows(NEW), config, learning_rate=learning_rate) for start in starts]
    return [fmean(hard.accuracy(model, labels) for model in models) for labels in (OLD, NEW)]


def scores(config, seeds=3, learning_rate=1e-2):
    """The accuracy on the old and on the new labels, as a mean over seeds."""
    return _scores(json.dumps(config), seeds, learning_rate)


@pytest.mark.slow
def test_the_new_task_needs_training_and_training_alone_forgets_the_old():
    assert scores({}, 1, learning_rate=0)[1] < 0.5
    old, new = scores(ONLY_ALIGNMENT)
    assert old < 0.35 and new > 0.95


def test_the_defaults_learn_and_keep():
    old, new = scores({})
    assert old > 0.95 and new > 0.75


@pytest.mark.parametrize(
    ("strategy", "seeds"),
    [
        ({"replay": "auto"}, 1),
        ({"replay": "fdr"}, 1),
        ({"replay": "fdr", "fdr_fraction": 0.2}, 1),
        ({"replay": "border_control"}, 1),
        ({"replay": "border_control", "border_top_k": 15}, 1),
        ({"replay": "random"}, 1),
        ({"distill": "features"}, 1),
        ({"distill": "logits"}, 1),
        ({"protect": "shutoff", "alpha": 0.5, "shutoff_share": 0.8}, 3),
        ({"protect": "shutoff", "shutoff_mode": "hard", "shutoff_share": 0.8}, 3),
        ({"protect": "ewc", "ewc_lambda": 1e3}, 3),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_strategy_keeps_what_is_lost_without_it(strategy, seeds):
    old, new = scores(ONLY_ALIGNMENT | strategy, seeds)
    assert old > scores(ONLY_ALIGNMENT, seeds)[0] + 0.3
    assert new > 0.7


def test_alignment_lets_old_labels_compete_with_new_ones():
    aligned, plain = (scores({"replay": "none", "realign_head": realign}, 1) for realign in (True, False))
    assert aligned[0] > plain[0] + 0.5 and aligned[1] > 0.7


def test_model_inversion_keeps_the_labels_of_a_model_without_a_state(monkeypatch):
    found = []
    for _ in range(2):
        attach(model := copy.deepcopy(first(0)), None)
        found.append(hard.accuracy(train(model, hard.rows(NEW), {"allow_forgetting": True}), OLD))
        monkeypatch.setattr(ModelInversion, "_invert", lambda *_: None)
        monkeypatch.setattr(LabelStatistics, "drift_compensated", lambda statistics, *_: statistics)
    assert found[0] > found[1] + 0.4


def test_random_replay_holds_a_regression_without_a_state(make_trainer, monkeypatch):
    start, found = tiny.classifier(num_labels=1), []
    make_trainer(start, as_stock(start, scored(tiny.FIRST)), cls=Trainer, num_train_epochs=20).train()
    for _ in range(2):
        make_trainer(
            model := copy.deepcopy(start), scored(["drum"]), {"allow_forgetting": True}, num_train_epochs=8
        ).train()
        found.append(metrics_of(model, scored(tiny.FIRST, 1))["loss"])
        monkeypatch.setattr(RandomReplay, "before_task", lambda *_: None)
    assert found[0] < found[1] / 2


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_logit_distillation_holds_the_old_outputs_and_not_the_features(problem):
    def rows(labels):
        found = hard.rows(labels)
        targets = [[label] if "multi" in problem else float(labels.index(label)) for label in found["label"]]
        return Dataset.from_dict({"input_ids": found["input_ids"][:], "label": targets})

    start = train(
        hard.model(problem_type=problem, num_labels=2 if "multi" in problem else 1),
        rows(OLD),
        {"realign_head": False},
        learning_rate=3e-3,
    )
    # With some examples of the old labels, the new ones count as lacking them.
    new = concatenate_datasets([rows(NEW), rows(OLD).select(range(18))])
    inputs, outputs, features = torch.tensor(rows(NEW)["input_ids"][:]), {}, {}
    for distill in ("none", "logits", "features"):
        config = {
            "replay": "none",
            "realign_head": False,
            "distill": distill,
            "distill_weight": 30,
            "allow_repeat": True,
        }
        model = train(copy.deepcopy(start), new, config, num_train_epochs=8, learning_rate=3e-3).eval()
        with torch.no_grad():
            before, after = (one.eval()(inputs).logits[:, : start.num_labels] for one in (start, model))
            outputs[distill] = (after.sigmoid() - before.sigmoid() if "multi" in problem else after - before).norm()
            features[distill] = (model.bert(inputs).pooler_output - start.bert(inputs).pooler_output).norm()
    assert outputs["logits"] < min(outputs["none"], outputs["features"]) / 2
    assert features["features"] < features["logits"]
