import json
import shutil

import numpy as np
import pytest
import torch

from hf_incremental import CheckpointError, Predictor
from hf_incremental.checkpoint.manifest import sealed
from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.serving import calibration
from hf_incremental.state import State
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from tests import tiny
from tests.hub.conftest import hub  # noqa: F401
from tests.serving.conftest import STORED, TEXTS, table
from tests.trainer.test_task_types import pictures


def test_the_temperature_that_made_the_labels_is_found():
    logits = 6 * torch.randn(20_000, 5)
    labels = torch.multinomial((logits / 2.5).softmax(1), 1)[:, 0]
    assert calibration.fit_temperature(logits, labels) == pytest.approx(2.5, rel=0.03)
    hits = logits.argmax(1) == labels
    assert calibration.calibration_error(logits / 2.5, hits) < 0.015 < 0.1 < calibration.calibration_error(logits, hits)


def test_a_few_rows_that_are_all_right_do_not_make_it_certain():
    logits = torch.eye(2).repeat(10, 1)
    assert 0.9 < (logits / calibration.fit_temperature(logits, logits.argmax(1))).softmax(1).max() < 0.99


def test_new_rows_are_rejected_as_often_as_was_asked():
    # A uniform score lies below a threshold with just that probability.
    thresholds = [calibration.conformal_threshold(torch.rand(39), 0.05) for _ in range(3000)]
    assert np.mean(thresholds) == pytest.approx(0.05, abs=0.003)


def test_the_distance_is_mahalanobis_under_each_labels_own_covariance():
    labels = torch.arange(600) % 3
    features, rows = torch.randn(600, 40) * torch.rand(3, 40)[labels] + torch.randn(3, 40)[labels], torch.randn(9, 40)
    stored = LabelStatistics.empty(40).add(features, labels).grown(4).tensors()
    statistics = LabelStatistics.from_tensors(stored)
    shared = torch.linalg.inv(statistics.whitening()).matrix_power(2)
    expected = []
    for own, mean in zip(statistics.directions[:3], statistics.means, strict=False):
        precision = torch.linalg.inv(shared + own.T @ own / 200 / calibration.OWN_RIDGE)
        expected.append(((rows - mean) @ precision * (rows - mean)).sum(1))
    scope = calibration.ScopeScore(State("finetune", "", [], {}, [], statistics=stored))
    torch.testing.assert_close(scope.log_distance(rows), torch.stack(expected).amin(0).log(), atol=1e-3, rtol=0)


def test_an_ssfn_heads_sums_give_the_distances_that_its_rows_do():
    runtime, rows = Predictor(STORED / "ssfn").runtime, tiny.rows(tiny.FIRST)
    features = torch.tensor(np.array(runtime.run(rows.remove_columns("label").to_list()).features))
    labels = torch.tensor([tiny.FIRST.index(label) for label in rows["label"]])
    whitening = LabelStatistics.empty(features.shape[1]).add(features, labels).whitening()
    means = torch.stack([features[labels == label].mean(0) for label in range(3)])
    expected = ((features[:, None] - means) @ whitening).square().sum(2).amin(1).log()
    torch.testing.assert_close(
        calibration.ScopeScore(runtime.state).log_distance(features), expected, atol=0.01, rtol=0
    )


def test_an_image_classifier(command, tmp_path):
    for at, row in enumerate(pictures(["red", "green"], seed=1)):
        (tmp_path / "valid" / row["label"]).mkdir(parents=True, exist_ok=True)
        row["image"].save(tmp_path / "valid" / row["label"] / f"{at}.png")
    result = command(
        "calibrate", "--model", STORED / "images", "--data", tmp_path / "valid", "--output", tmp_path / "m"
    )
    assert result.status == 0, result.err
    found = Predictor(tmp_path / "m")(pictures(["red", "blue"], seed=2)["image"][:], explain=True)
    assert sum(row["label"] == "red" for row in found[:16]) > 12 and all(row["rejected"] for row in found[16:])
    assert found[0]["words"] == [] and found[0]["examples"][0]["label"] == "red"


@pytest.mark.parametrize("name", ["ssfn", "classification", "lora"])
def test_it_rejects_what_it_says_and_most_other_topics(command, write, valid, tmp_path, name):
    base, model = ["--base-model", STORED / "base"] * (name == "lora"), tmp_path / "model"
    said = command("calibrate", "--model", STORED / name, "--data", valid, "--reject", 0.1, "--output", model, *base)
    rows = table(command("predict", "--model", model, "--data", valid, *base))
    accepted = [row["prediction"] == row["label"] for row in rows if row["prediction"]]
    assert len(rows) - len(accepted) == 18 and all(row["score"] for row in rows)
    assert "9.1% of these rows" in said.out and f"{np.mean(accepted):.1%} on the rest" in said.out
    before, after = (
        json.loads(command("evaluate", "--model", one, "--data", valid, "--json", *base).out)
        for one in (STORED / name, model)
    )
    assert after == before | {
        "rejected": pytest.approx(18 / 198),
        "accepted_accuracy": pytest.approx(np.mean(accepted)),
    }
    others = table(command("predict", "--model", model, "--data", write("other.csv", tiny.rows(tiny.SECOND)), *base))
    assert np.mean([not row["prediction"] for row in others]) > 0.5


def test_rows_of_other_labels_are_reported_and_not_fitted(command, write, calibrated, valid, tmp_path):
    others = write("others.csv", tiny.rows(tiny.SECOND, 10)).read_text().split("\n", 1)[1]
    (mixed := tmp_path / "mixed.csv").write_text(valid.read_text() + others)
    result = command("calibrate", "--model", STORED / "ssfn", "--data", mixed, "--output", tmp_path / "model")
    assert "of 20 rows with other labels" in result.out
    ours, theirs = (read_manifest(str(one))["calibration"] for one in (tmp_path / "model", calibrated("ssfn")))
    assert all(ours[key] == pytest.approx(theirs[key], rel=1e-3) for key in ("temperature", "rule"))


def test_reject_zero_only_fits_the_probabilities(command, calibrated, valid, tmp_path):
    command("calibrate", "--model", calibrated("ssfn"), "--data", valid, "--reject", 0, "--output", tmp_path)
    found, scores = Predictor(tmp_path)(TEXTS), [row["score"] for row in Predictor(calibrated("ssfn"))(TEXTS)]
    assert all("rejected" not in row for row in found) and [row["score"] for row in found] == pytest.approx(scores)
    assert scores != pytest.approx([row["score"] for row in Predictor(STORED / "ssfn")(TEXTS)])


@pytest.mark.parametrize("name", ["ssfn", "classification"])
def test_renaming_keeps_the_rule_and_other_changes_make_it_stale(command, write, calibrated, tmp_path, caplog, name):
    model, texts = calibrated(name), tiny.rows(tiny.SECOND, seed=3)["text"][:]
    command("rename", "--model", model, "--label", "apple", "--to", "pear", "--output", tmp_path / "renamed")
    ours, theirs = ([row["rejected"] for row in Predictor(one)(texts)] for one in (tmp_path / "renamed", model))
    assert ours == theirs and "stale" not in caplog.text
    command("forget", "--model", model, "--label", "apple", "--output", tmp_path / "retired")
    command(
        "learn", "--model", model, "--train", write("new.csv", tiny.rows(tiny.SECOND)), "--output", tmp_path / "next"
    )
    assert "stale" in caplog.text
    for changed in ("retired", "next"):
        caplog.clear()
        assert all(row["label"] for row in Predictor(tmp_path / changed)(texts)) and "stale" in caplog.text


def test_a_rule_that_is_lost_or_unsound_is_an_error(calibrated, tmp_path):
    folder = shutil.copytree(calibrated("ssfn"), tmp_path / "model")
    manifest = read_manifest(str(folder))
    manifest["calibration"]["temperature"] = 0.0
    (folder / "incremental" / "manifest.json").write_bytes(sealed(manifest))
    with pytest.raises(CheckpointError, match="'calibration' is missing or malformed"):
        Predictor(folder)
    shutil.rmtree(folder / "incremental")
    with pytest.raises(CheckpointError, match="cannot be read"):
        Predictor(folder)


@pytest.mark.parametrize(
    ("name", "rows", "flags", "cause"),
    [
        ("ssfn", tiny.rows(tiny.FIRST), [], "seen these rows in task 1"),
        ("classification", tiny.rows(tiny.FIRST, 50), [], "seen these rows in task 1"),
        ("classification", tiny.rows(tiny.FIRST, 50).select(range(120)), [], "seen these rows in task 1"),
        ("ssfn", tiny.rows(tiny.FIRST, 6, 1), [], "at least 19"),
        ("ssfn", tiny.rows(tiny.SECOND), [], "has one of the model's labels"),
        ("ssfn", tiny.rows(tiny.FIRST, 9, 1), ["--reject", 5], "a fraction below 1"),
        ("multi-label", tiny.rows(tiny.FIRST, 9, 1), [], "for single-label classifiers"),
    ],
)
def test_refusals(command, write, tmp_path, name, rows, flags, cause):
    data, output = write("rows.csv", rows), tmp_path / "model"
    result = command("calibrate", "--model", STORED / name, "--data", data, "--output", output, *flags)
    assert result.status == 2 and cause in result.err and not output.exists()


def test_the_rule_travels_through_the_hub(command, hub, calibrated):  # noqa: F811
    hub.log_in("acme")
    for model in (STORED / "ssfn", calibrated("ssfn")):
        assert command("push", "--model", model, "--repo", "acme/topics").status == 0
        assert Predictor("acme/topics")(TEXTS) == Predictor(model)(TEXTS)
