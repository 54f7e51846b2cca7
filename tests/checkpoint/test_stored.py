"""Checkpoints as earlier releases wrote them open whole, and can be continued."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_incremental import load_adapter
from hf_incremental.checkpoint.locate import attached
from hf_incremental.checkpoint.manifest import FORMAT_VERSION
from tests.checkpoint.stored import KINDS, LOADERS, outputs, processor_of
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import figures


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
    before = figures(model, rows(FIRST), processor)
    config = None if name == "ssfn" else {"protect": "shutoff"}
    trainer = make_trainer(model, rows(SECOND), config, trainer_kwargs={"processing_class": processor})
    assert len(attached(model).replay or ()) == expected["rows"]
    trainer.train()
    trainer.save_model(tmp_path / "next")
    after = figures(model, rows(FIRST), processor)
    assert len(trainer.history) == 2
    assert after["loss"] < before["loss"] + 0.7 if "loss" in after else after["accuracy"] > 0.7 * before["accuracy"]
