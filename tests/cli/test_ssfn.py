import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from datasets import Dataset
from PIL import Image
from transformers import AutoConfig, AutoModel, ViTImageProcessorPil, Wav2Vec2FeatureExtractor, pipeline

from tests import tiny
from tests.tiny import FIRST, SECOND

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture
def learn(command, tmp_path):
    def run(model, train, output, *flags):
        done = command("learn", "--model", model, "--train", train, "--output", tmp_path / output, *flags)
        assert done.status == 0, done.err
        return tmp_path / output

    return run


def predicted(command, model, data, *flags):
    return list(csv.DictReader(io.StringIO(command("predict", "--model", model, "--data", data, *flags).out)))


def metrics_of(command, model, data):
    return json.loads(command("evaluate", "--model", model, "--data", data, "--json").out)


def test_a_bare_encoder_gets_the_head_and_keeps_it(command, learn, write, encoder):
    first, test = write("1.csv", tiny.rows(FIRST)), write("test.csv", tiny.rows(FIRST + SECOND, 10, seed=4))
    model = learn(learn(encoder, first, "model"), write("2.csv", tiny.rows(SECOND)), "model", "--eval", test)
    manifest = json.loads((model / "incremental" / "manifest.json").read_text())
    assert (manifest["method"], [task["rows"] for task in manifest["tasks"]]) == ("ssfn", [90, 60])
    assert manifest["tasks"][1]["evaluation"]["old_accuracy"] > 0.9
    assert str(encoder) not in (model / "config.json").read_text()
    assert metrics_of(command, model, test)["accuracy"] > 0.9
    row = predicted(command, model, test)[0]
    (answer,) = pipeline("text-classification", str(model))(row["text"])
    assert (answer["label"], answer["score"]) == (row["prediction"], pytest.approx(float(row["score"]), abs=1e-4))
    again = command("learn", "--model", model, "--train", first, "--output", model)
    assert (again.status, "No row is new" in again.out) == (0, True)
    assert json.loads((model / "incremental" / "manifest.json").read_text())["id"] == manifest["id"]


def test_predict_abstains_below_a_threshold(command, learn, write, encoder):
    model = learn(encoder, write("1.csv", tiny.rows(FIRST)), "model")
    rows = predicted(command, model, write("in.csv", tiny.rows(FIRST + SECOND, 5)), "--threshold", 0.9)
    assert {bool(row["prediction"]) for row in rows} == {True, False}
    assert all(bool(row["prediction"]) == (float(row["score"]) >= 0.9) for row in rows)


def test_merge_then_forget_the_rows_then_the_label(command, learn, write, encoder, tmp_path):
    second, test = write("2.csv", tiny.rows(SECOND)), write("test.csv", tiny.rows(FIRST + SECOND, 5, seed=4))
    left, right = learn(encoder, write("1.csv", tiny.rows(FIRST)), "left"), learn(encoder, second, "right")
    both = tmp_path / "both"

    def scores(model):
        return [
            (row["prediction"], pytest.approx(float(row["score"]), abs=1e-3)) for row in predicted(command, model, test)
        ]

    assert command("merge", "--model", left, right, "--base", encoder, "--output", both).status == 0
    assert scores(both) == scores(learn(left, second, "in_turn"))
    assert "Removed 60 rows" in command("forget", "--model", both, "--data", second, "--output", both).out
    assert scores(both) == scores(left)
    assert "still shape the statistics" in command("forget", "--model", both, "--label", "boat", "--output", both).out
    command("rename", "--model", both, "--label", "apple", "--to", "pear", "--output", both)
    assert {label for label, _ in scores(both)} == {"pear", "cloud"}


def test_multi_label_and_regression_files(command, learn, write, encoder):
    rows = tiny.rows(FIRST)
    tags = write(
        "tags.csv", Dataset.from_dict({"text": rows["text"][:], "label": [f"{name}|all" for name in rows["label"]]})
    )
    model = learn(encoder, tags, "tags", "--task", "multi-label")
    assert set(predicted(command, model, tags)[0]["prediction"].split("|")) == {"apple", "all"}
    assert metrics_of(command, model, tags)["f1"] > 0.95
    assert (
        "does not fit"
        in command("learn", "--model", model, "--train", tags, "--output", model, "--task", "regression").err
    )
    stars = write("stars.csv", Dataset.from_dict({"text": rows["text"][:], "label": [1.5] * 30 + [3] * 30 + [5] * 30}))
    model = learn(encoder, stars, "stars", "--task", "regression")
    assert metrics_of(command, model, stars)["loss"] < 0.3
    assert float(predicted(command, model, stars)[-1]["prediction"]) == pytest.approx(5, abs=1)


@pytest.mark.parametrize("modality", ["image", "audio"])
def test_class_folders_of_images_and_audio(command, learn, tmp_path, modality):
    random = np.random.default_rng(0)
    for part, label, level in [
        ("one", "low", 0),
        ("one", "mid", 1),
        ("two", "high", 2),
        ("test", "low", 0),
        ("test", "high", 2),
    ]:
        (folder := tmp_path / part / label).mkdir(parents=True)
        for number in range(8):
            if modality == "image":
                pixels = random.integers(0, 80, (20, 20, 3)) + 170 * np.eye(3)[level]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
            else:
                times = np.arange(random.integers(2000, 3000)) / 8000
                soundfile.write(folder / f"{number}.wav", 0.5 * np.sin(2 * np.pi * 200 * 4**level * times), 8000)
    if modality == "image":
        config, processor = (
            AutoConfig.for_model("vit", image_size=16, patch_size=8, **SMALL),
            ViTImageProcessorPil(size=16),
        )
    else:
        convolutions = {"conv_dim": [16, 16], "conv_kernel": [10, 8], "conv_stride": [5, 8]}
        config, processor = AutoConfig.for_model("wav2vec2", **convolutions, **SMALL), Wav2Vec2FeatureExtractor()
    AutoModel.from_config(config).save_pretrained(tmp_path / "encoder")
    processor.save_pretrained(tmp_path / "encoder")
    model = learn(learn(tmp_path / "encoder", tmp_path / "one", "model"), tmp_path / "two", "model")
    assert metrics_of(command, model, tmp_path / "test")["accuracy"] > 0.9
    assert len(predicted(command, model, tmp_path / "test")) == 16


def test_a_method_never_drops_a_checkpoints_labels(command, learn, write, encoder, first_task, tmp_path):
    train = write("2.csv", tiny.rows(SECOND))
    for model, method, message in [
        (first_task, "ssfn", "would lose"),
        (learn(encoder, train, "head"), "finetune", "cannot be"),
    ]:
        done = command("learn", "--model", model, "--train", train, "--output", tmp_path / "out", "--method", method)
        assert (done.status, message in done.err) == (2, True)


@pytest.mark.parametrize("imports", ["hf_incremental, transformers", "transformers, hf_incremental"])
def test_importing_the_package_is_enough_for_pipeline(learn, write, encoder, imports):
    model = learn(encoder, write("1.csv", tiny.rows(FIRST)), "model")
    script = f"import {imports}; print(transformers.pipeline('text-classification', {str(model)!r})('boata boatb'))"
    assert "'boat'" in subprocess.check_output([sys.executable, "-c", script], text=True, stdin=subprocess.DEVNULL)
