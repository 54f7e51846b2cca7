"""The stored checkpoints' contents. `python -m tests.checkpoint.stored FOLDER` writes a set in the present format.

Do that once for each new format version, and never change a set that has been released.
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForTokenClassification,
)

from hf_incremental import attach_ssfn_head
from tests import tiny
from tests.conftest import _trainer
from tests.tiny import FIRST
from tests.trainer import test_language as language
from tests.trainer import test_task_types as heads

SMALL = {"hidden_size": 16, "intermediate_size": 16}


def _lora():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    return peft.get_peft_model(tiny.classifier(**SMALL), config)


# For each checkpoint: its fresh model, and the rows of a task with the given topics.
KINDS = {
    "classification": (lambda: tiny.classifier(**SMALL), lambda topics: tiny.rows(topics, 50)),
    "ssfn": (lambda: attach_ssfn_head(AutoModel.from_config(tiny.config(**SMALL)), width=16, num_layers=1), tiny.rows),
    "lora": (_lora, tiny.rows),
    "multi-label": (lambda: tiny.classifier(problem_type="multi_label_classification", **SMALL), heads.with_two_topics),
    "regression": (lambda: tiny.classifier(num_labels=1, **SMALL), heads.scored),
    "token-classification": (lambda: AutoModelForTokenClassification.from_config(tiny.config(**SMALL)), heads.tagged),
    "causal-lm": (lambda: language.language_model("llama", **SMALL), language.texts),
    "images": (
        lambda: heads.image_model("vit")[0],
        lambda topics: heads.pictures(["red", "green"] if topics == FIRST else ["blue", "grey"]),
    ),
}
LOADERS = {
    "token-classification": AutoModelForTokenClassification,
    "causal-lm": AutoModelForCausalLM,
    "images": AutoModelForImageClassification,
}


def processor_of(name, folder):
    return (transformers.AutoImageProcessor if name == "images" else transformers.AutoTokenizer).from_pretrained(folder)


@torch.no_grad()
def outputs(name, model):
    if name == "images":
        return model.eval()(pixel_values=torch.linspace(-1, 1, 768).view(1, 3, 16, 16)).logits
    return model.eval()(**tiny.tokenizer()(["applea the boatb"], return_tensors="pt")).logits


def write(folder):
    expected = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (fresh, rows) in KINDS.items():
            torch.manual_seed(0)
            model, processor = fresh(), heads.image_model("vit")[1] if name == "images" else language.tokenizer()
            config = {"replay_per_label": 3} if name == "images" else None
            options = {"trainer_kwargs": {"processing_class": processor}, "num_train_epochs": 10, "learning_rate": 1e-2}
            trainer = _trainer(scratch, model, rows(FIRST), config, **options)
            trainer.train()
            trainer.save_model(folder / name)
            expected[name] = {"logits": outputs(name, model).tolist(), "rows": trainer.history[0]["replay_rows"]}
    tiny.classifier(**SMALL).bert.save_pretrained(folder / "base")
    for lock in folder.rglob(".incremental.lock"):
        lock.unlink()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
