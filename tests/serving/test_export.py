import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import transformers
from PIL import Image
from tokenizers import Tokenizer

from hf_incremental import CheckpointError, Predictor, load_adapter
from hf_incremental.serving import export
from hf_incremental.serving.images import image_settings, pixel_values
from tests import tiny
from tests.serving.conftest import STORED, TEXTS, table
from tests.trainer.test_task_types import pictures, tagged

pytest.importorskip("torch", minversion="2.13")
OTHERS = tiny.rows(tiny.SECOND, 10)["text"][:]


def assert_same(ours, theirs):
    assert [row | {"score": 0} for row in ours] == [row | {"score": 0} for row in theirs]
    np.testing.assert_allclose(*(np.hstack([row["score"] for row in rows]) for rows in (ours, theirs)), atol=1e-4)


@pytest.mark.parametrize("name", ["ssfn", "classification"])
def test_an_export_answers_and_rejects_as_its_checkpoint_does(calibrated, exported, name):
    ours, theirs = Predictor(exported(calibrated(name))), Predictor(calibrated(name))
    texts = [*TEXTS, *OTHERS, "applea " * 100]
    assert_same(found := ours(texts), theirs(texts))
    assert {row["rejected"] for row in found} == {True, False} and found[-1]["truncated"]
    pairs = list(zip(TEXTS, OTHERS, strict=False))
    assert_same(ours(pairs), theirs(pairs))


def test_onnx_runtime_and_tokenizers_alone_serve_it(calibrated, exported):
    folder, texts = exported(calibrated("ssfn")), [*TEXTS, *OTHERS]
    settings = json.loads((folder / "serving.json").read_text())
    rows = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    feed = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
    logits, scores = onnxruntime.InferenceSession(folder / "model.onnx").run(["logits", "in_scope"], feed)
    found = [
        settings["labels"][id] if score >= settings["threshold"] else None
        for id, score in zip(logits.argmax(1), scores, strict=True)
    ]
    assert found == [row["label"] for row in Predictor(calibrated("ssfn"))(texts)]


def test_an_export_holds_no_rows_state_or_paths(calibrated, exported):
    folder = exported(model := calibrated("classification"))
    assert sorted(path.name for path in folder.iterdir()) == ["model.onnx", "serving.json", "tokenizer.json"]
    content = b"".join(path.read_bytes() for path in folder.iterdir())
    rows = [example.text for example in Predictor(model).runtime.stored_examples()]
    assert rows and not any(text.encode() in content for text in [*rows, str(model), "site-packages", ".py"])


def test_predicting_from_an_export_imports_no_heavy_library(calibrated, exported, valid):
    script = (
        "import sys; from hf_incremental.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not sys.modules.keys() & {'torch', 'transformers', 'datasets', 'sklearn'}"
    )
    flags = ["predict", "--model", exported(calibrated("ssfn")), "--data", valid, "--explain"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and done.stdout.count("\n") == 199, done.stderr


def test_int8_reports_its_agreement_and_evaluates(command, calibrated, valid, tmp_path):
    model = calibrated("ssfn")
    result = command("export", "--model", model, "--output", tmp_path / "int8", "--int8", "--data", valid)
    ours, theirs = (table(command("predict", "--model", one, "--data", valid)) for one in (tmp_path / "int8", model))
    same = np.mean([one["prediction"] == other["prediction"] for one, other in zip(ours, theirs, strict=True)])
    assert f"On 198 given rows, {same:.2%} of its answers" in result.out
    assert b"MatMulInteger" in (tmp_path / "int8" / "model.onnx").read_bytes()
    gate = command("evaluate", "--model", tmp_path / "int8", "--baseline", model, "--data", valid, "--max-drop", 0.02)
    assert gate.status == 0 and "would reject" in gate.out


def test_an_adapter_is_merged_into_its_export(exported):
    folder = exported(STORED / "lora", "--base-model", STORED / "base")
    expected = tiny.logits(load_adapter(STORED / "lora", base_model=STORED / "base"), {"text": TEXTS}).softmax(1)
    assert [row["score"] for row in Predictor(folder)(TEXTS)] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert b"lora_A" not in (folder / "model.onnx").read_bytes()


def test_a_decoder_with_rotary_embeddings_and_padding_on_the_left(exported, tmp_path):
    tiny.classifier("llama", problem_type="single_label_classification").save_pretrained(tmp_path)
    tiny.tokenizer(padding_side="left").save_pretrained(tmp_path)
    assert_same(Predictor(exported(tmp_path))(TEXTS), Predictor(tmp_path)(TEXTS))


def test_a_tagger(exported):
    rows = tagged(tiny.FIRST)["tokens"][:20]
    rows.append([word for row in rows for word in row])
    model = STORED / "token-classification"
    assert_same(Predictor(exported(model))(rows), Predictor(model)(rows))


def test_images(exported, tmp_path):
    images = [image.resize((40, 25)) for image in pictures(["red", "green"])["image"][::4]]
    images[0].save(path := tmp_path / "first.png")
    inputs = [path, path.read_bytes(), *images]
    assert_same(found := Predictor(exported(STORED / "images"))(inputs), Predictor(STORED / "images")(inputs))
    assert [row["label"] for row in found] == ["red"] * 6 + ["green"] * 4


@pytest.mark.parametrize("size", [(50, 31), (33, 90), (7, 9)])
@pytest.mark.parametrize(
    "processor",
    [
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 24}),
        transformers.BitImageProcessorPil(size={"shortest_edge": 21}, crop_size={"height": 18, "width": 18}),
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 20}),
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 384}, do_normalize=False),
    ],
)
def test_pixels_are_the_image_processors(processor, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    expected = processor(image, return_tensors="np")["pixel_values"][0]
    np.testing.assert_allclose(pixel_values(image, image_settings(processor)), expected, atol=1e-5)


def test_an_export_that_disagrees_leaves_the_folder_as_it_was(command, calibrated, exported, tmp_path, monkeypatch):
    folder = shutil.copytree(exported(calibrated("ssfn")), tmp_path / "served")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    # The graph of another model with the same inputs and outputs.
    other = export.onnx.load(exported(calibrated("classification")) / "model.onnx")
    monkeypatch.setattr(export, "_traced", lambda *_: other)
    result = command("export", "--model", calibrated("ssfn"), "--output", folder)
    assert result.status == 2 and "logits are not the checkpoint's" in result.err
    monkeypatch.setattr(export, "check_outputs", lambda *_: None)
    result = command("export", "--model", STORED / "multi-label", "--output", folder)
    assert result.status == 2 and "disagrees with the checkpoint" in result.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["model.onnx", "serving.json"])
def test_files_of_different_exports_do_not_load(calibrated, exported, tmp_path, name):
    folder = shutil.copytree(exported(calibrated("ssfn")), tmp_path / "served")
    shutil.copy(exported(calibrated("classification")) / name, folder)
    with pytest.raises(CheckpointError, match="different exports"):
        Predictor(folder)


def test_refusals(command, calibrated, exported, tmp_path):
    (tmp_path / "notes.txt").touch()
    for model, output, cause in [
        (STORED / "ssfn", tmp_path, "is not an export, and holds files"),
        (STORED / "causal-lm", tmp_path / "new", "this is a causal-lm model"),
        (exported(calibrated("ssfn")), tmp_path / "new", "is an exported model"),
    ]:
        result = command("export", "--model", model, "--output", output)
        assert result.status == 2 and cause in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_without_the_extra_the_message_gives_the_install_line(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    for name in ("serving", "cli"):
        monkeypatch.delitem(sys.modules, f"hf_incremental.{name}.export", raising=False)
    result = command("export", "--model", STORED / "ssfn", "--output", tmp_path)
    assert result.status == 2 and "pip install 'hf-incremental[onnx]'" in result.err
