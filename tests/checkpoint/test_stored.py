"""Checkpoints as earlier releases wrote them open whole, and can be continued."""

import json
import random
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_incremental import IncrementalError, load_adapter
from hf_incremental.checkpoint.locate import attached, find_state
from hf_incremental.checkpoint.manifest import FORMAT_VERSION
from tests import tiny
from tests.checkpoint.stored import KINDS, LOADERS, outputs, processor_of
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


WORDS = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)][:1200]


def texts(words, count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(words, k=5) + chance.choices(WORDS[:5], k=2)) for _ in range(count)]


def test_a_stored_checkpoint_with_a_veto_predicts_as_before_and_continues(make_trainer, tmp_path):
    root = Path(__file__).with_name("format_1")
    model, tokenizer = tiny.load(root / "veto"), AutoTokenizer.from_pretrained(root / "veto")
    others, topic, later = texts(WORDS[:500], 100, 1), texts(WORDS[600:620], 100, 2), WORDS[700:720]
    logits = model(**tokenizer([others[0], topic[0]], return_tensors="pt")).logits
    expected = json.loads((root / "expected.json").read_text())["veto"]["logits"]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=1e-3, rtol=1e-3)

    rows = Dataset.from_dict({"text": texts(later, 60, 0), "label": ["later"] * 60})
    with pytest.raises(IncrementalError, match="--unlabeled"):
        make_trainer(model, rows, trainer_kwargs={"processing_class": tokenizer}).train()
    options = {"processing_class": tokenizer, "unlabeled_dataset": texts(WORDS[:500], 200, 3)}
    trainer = make_trainer(model, rows, trainer_kwargs=options, learning_rate=1e-3, num_train_epochs=4)
    trainer.train()
    trainer.save_model(tmp_path / "next")
    model = tiny.load(tmp_path / "next").eval()
    assert "veto.site" not in find_state(model).statistics

    def share(rows, *labels):
        ids = model(**tokenizer(rows, return_tensors="pt")).logits.argmax(1).tolist()
        return sum(model.config.id2label[id] in labels for id in ids) / len(rows)

    assert share(others, "no", "yes") > 0.95
    assert min(share(topic, "topic"), share(texts(later, 100, 2), "later")) > 0.85
