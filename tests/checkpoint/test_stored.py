"""Checkpoints as earlier releases wrote them open whole, and can be continued."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from hf_incremental import load_adapter
from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.manifest import FORMAT_VERSION
from tests import tiny
from tests.checkpoint.stored import KINDS, LOADERS, outputs, processor_of
from tests.strategies import test_veto as veto
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import metrics_of


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_opens_and_continues(make_trainer, tmp_path, version, name):
    root = Path(__file__).with_name(f"format_{version}")
    folder, expected, rows = root / name, json.loads((root / "expected.json").read_text())[name], KINDS[name][1]
    if name == "lora":
        model = load_adapter(folder, base_model=root / "base")
    else:
        model = LOADERS.get(name, AutoModelForSequenceClassification).from_pretrained(folder)
    torch.testing.assert_close(outputs(name, model), torch.tensor(expected["logits"]), atol=1e-3, rtol=1e-3)

    processor = processor_of(name, folder)
    before = metrics_of(model, rows(FIRST), processor)
    config = None if name == "ssfn" else {"protect": "shutoff"}
    trainer = make_trainer(model, rows(SECOND), config, trainer_kwargs={"processing_class": processor})
    assert len(attached(model).replay or ()) == expected["rows"]
    trainer.train()
    trainer.save_model(tmp_path / "next")
    after = metrics_of(model, rows(FIRST), processor)
    assert len(trainer.history) == 2
    assert after["loss"] < before["loss"] + 0.7 if "loss" in after else after["accuracy"] > 0.7 * before["accuracy"]


def test_a_stored_checkpoint_with_a_veto_predicts_as_before_and_continues(make_trainer):
    root = Path(__file__).with_name("format_1")
    model, topic, later = tiny.load(root / "veto"), veto.texts(veto.TOPIC, 100, 2), veto.WORDS[700:720]
    logits = model(**veto.TOKENIZER([veto.OTHERS[0], topic[0]], return_tensors="pt")).logits
    expected = json.loads((root / "expected.json").read_text())["veto"]["logits"]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=1e-3, rtol=1e-3)

    rows = Dataset.from_dict({"text": veto.texts(later, 60, 0), "label": ["later"] * 60})
    trainer = make_trainer(model, rows, trainer_kwargs={"processing_class": veto.TOKENIZER}, learning_rate=1e-3)
    assert "veto.site" in attached(model).statistics
    trainer.train()
    assert veto.share(model, veto.OTHERS, "no", "yes") > 0.95
    assert min(veto.share(model, topic, "topic"), veto.share(model, veto.texts(later, 100, 2), "later")) > 0.85
