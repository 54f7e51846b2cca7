"""Folders whose head is another library's."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM

from hf_incremental import CheckpointError, IncrementalTrainer, attach_ssfn_head
from hf_incremental.checkpoint.sources import read_manifest
from tests import tiny
from tests.files.exports import WRITERS
from tests.hub.conftest import hub  # noqa: F401
from tests.tiny import FIRST, SECOND


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("The pickle was opened",)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def setfit(encoder):
    (encoder / "config_setfit.json").write_text(json.dumps({"labels": FIRST, "normalize_embeddings": False}))
    (encoder / "model_head.pkl").write_bytes(pickle.dumps(Tripwire()))
    return encoder


@pytest.fixture(params=["SetFit", "in a file", "in the weights"])
def foreign(request, encoder):
    if request.param == "SetFit":
        return request.getfixturevalue("setfit")
    tiny.config(id2label=dict(enumerate(FIRST)), architectures=["IntentModel"]).save_pretrained(encoder)
    if request.param == "in a file":
        (encoder / "classifier.joblib").write_bytes(pickle.dumps(Tripwire()))
    else:
        weights = load_file(encoder / "model.safetensors") | {"intents.weight": torch.ones(3, 48)}
        save_file(weights, encoder / "model.safetensors", {"format": "pt"})
    return encoder


@pytest.fixture
def learn(command, write, tmp_path):
    def run(model, topics, *flags, output=tmp_path / "out"):
        rows = write("rows.csv", tiny.rows(topics, 8))
        return command("learn", "--model", model, "--train", rows, "--output", output, *flags)

    return run


@pytest.mark.parametrize("method", ["ssfn", "finetune"])
def test_its_labels_are_neither_lost_nor_saved_over(foreign, learn, tmp_path, method):
    before = contents(foreign)
    refused = learn(foreign, ["apple", *SECOND], "--method", method)
    assert refused.status == 2 and "cannot be read" in refused.err and "lack 'boat', 'cloud'" in refused.err
    assert learn(foreign, FIRST, "--method", method, "--overwrite", output=foreign).status == 2
    assert not (tmp_path / "out").exists()
    assert learn(foreign, FIRST + SECOND, "--method", method).status == 0
    assert read_manifest(str(tmp_path / "out"))["labels"] == FIRST + SECOND
    assert contents(foreign) == before
    assert learn(tmp_path / "out", tiny.THIRD).status == 0


def test_its_labels_can_be_given_up(foreign, learn, tmp_path):
    assert learn(foreign, SECOND, "--incremental-state", "none").status == 0
    assert read_manifest(str(tmp_path / "out"))["labels"] == SECOND


def test_predict_says_how_to_move_over(foreign, command, write):
    assert "To move over" in command("predict", "--model", foreign, "--data", write("a.csv", tiny.rows(FIRST))).err


def test_a_setfit_model_that_lists_no_labels_is_pointed_out(setfit, learn, caplog):
    (setfit / "config_setfit.json").unlink()
    done = learn(setfit, SECOND)
    assert done.status == 0 and "has a SetFit head, which cannot be read" in done.err + caplog.text


def test_a_setfit_model_on_the_hub(hub, setfit, learn):  # noqa: F811
    hub.create("ann/few-shot", private=False).commit({path.name: one for path, one in contents(setfit).items()})
    assert "ann/few-shot has a SetFit head" in learn("ann/few-shot", SECOND).err
    assert not [request for request in hub.requests if request.startswith("GET") and request.endswith(".pkl")]


@pytest.mark.parametrize("load", [tiny.load, lambda folder: attach_ssfn_head(AutoModel.from_pretrained(folder))])
def test_the_trainer_does_the_same(setfit, make_trainer, load):
    before = contents(setfit)
    with pytest.raises(CheckpointError, match=r"SetFit head.*lack 'apple'"):
        make_trainer(load(setfit), tiny.rows(SECOND, 8)).train()
    trainer = make_trainer(load(setfit), tiny.rows(FIRST, 8))
    trainer.train()
    with pytest.raises(CheckpointError, match="would break a model"):
        trainer.save_model(setfit)
    trainer.args.output_dir = str(setfit)
    with pytest.raises(CheckpointError, match="would break a model"):
        IncrementalTrainer(load(setfit), trainer.args, None, tiny.rows(FIRST), None, tiny.tokenizer()).train()
    assert contents(setfit) == before


@pytest.fixture
def pretrained(tmp_path):
    AutoModelForMaskedLM.from_config(tiny.config()).save_pretrained(tmp_path / "pretrained")
    tiny.tokenizer().save_pretrained(tmp_path / "pretrained")
    return tmp_path / "pretrained"


def test_a_pretraining_head_is_passed_over_but_not_saved_over(pretrained, learn, caplog):
    before = contents(pretrained)
    assert "would lose its head" in learn(pretrained, FIRST, output=pretrained).err
    done = learn(pretrained, FIRST)
    assert done.status == 0 and "cannot be read" not in done.err + caplog.text and contents(pretrained) == before


@pytest.mark.parametrize("name", ["label-studio.json", "prodigy.jsonl", "rasa.yml"])
def test_an_export_teaches_a_pretrained_model_labels_and_not_language(pretrained, command, tmp_path, name):
    Path(rows := tmp_path / name).write_text(WRITERS[name]([tuple(row.values()) for row in tiny.rows(FIRST, 8)], False))
    assert command("learn", "--model", pretrained, "--train", rows, "--output", tmp_path / "out").status == 0
    assert read_manifest(str(tmp_path / "out"))["labels"] == FIRST


def test_spans_teach_a_tagger(pretrained, command, tmp_path):
    texts = [
        f"{f'{one} ' * count}{word} {one}" for word in tiny.WORDS["boat"] for one in tiny.FILLERS for count in range(5)
    ]
    rows = [(text, [(text.index("boat"), text.index("boat") + 5, "ship")]) for text in texts]
    (tmp_path / "a.json").write_text(WRITERS["label-studio.json"](rows, True))
    (tmp_path / "b.txt").write_text("my my boatb the\n")
    flags = ["--task", "token-classification", "--learning-rate", 3e-3, "--output", tmp_path / "out"]
    assert command("learn", "--model", pretrained, "--train", tmp_path / "a.json", *flags).status == 0
    assert "O|O|B-ship|O" in command("predict", "--model", tmp_path / "out", "--data", tmp_path / "b.txt").out
