"""The precision of an adapter's base model."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from hf_incremental.checkpoint import frozen_base
from hf_incremental.cli import learn
from tests import tiny
from tests.tiny import FIRST, SECOND
from tests.trainer.test_language import language_model, texts, tokenizer

QUICKLY = ["--max-steps", 1, "--generated-rows", 4]


@pytest.fixture
def trained(monkeypatch):
    """Each trained model's kinds of frozen linear weights, and of trainable ones."""
    found, deliver = [], learn.CommandTrainer.deliver

    def noting(trainer, results):
        matrices = [one for name, one in trainer.model.named_parameters() if one.ndim == 2 and ".layer" in name]
        trainable = [one for one in trainer.model.parameters() if one.requires_grad]
        found.append(({one.dtype for one in matrices if not one.requires_grad}, {one.dtype for one in trainable}))
        deliver(trainer, results)

    monkeypatch.setattr(learn.CommandTrainer, "deliver", noting)
    return found


@pytest.fixture
def decoder(tmp_path):
    language_model("llama", hidden_size=64).bfloat16().save_pretrained(tmp_path / "decoder")
    tokenizer().save_pretrained(tmp_path / "decoder")
    return tmp_path / "decoder"


def test_an_adapter_goes_on_with_and_without_four_bits(command, write, decoder, trained, tmp_path):
    rows = write("rows.csv", texts(FIRST, count=3).remove_columns("label"))
    flags = ["learn", "--train", rows, "--output", output := tmp_path / "adapter", *QUICKLY, "--model"]
    for more in ([decoder, "--lora-rank", 2, "--load-in-4bit"], [output], [output, "--load-in-4bit"]):
        assert (done := command(*flags, *more)).status == 0, done.err
    assert trained == [({kind}, {torch.float32}) for kind in (torch.uint8, torch.float32, torch.uint8)]
    assert len(json.loads((output / "incremental/manifest.json").read_bytes())["tasks"]) == 3


@pytest.mark.parametrize(
    ("saved", "flags", "held"),
    [
        (torch.float16, ["--bf16", "false"], torch.float16),
        (torch.bfloat16, ["--load-in-4bit"], torch.uint8),
    ],
)
def test_a_large_base_keeps_16_bits_under_a_float32_head(
    command, write, trained, tmp_path, monkeypatch, saved, flags, held
):
    monkeypatch.setattr(frozen_base, "LARGE_MODEL", 1000)
    AutoModel.from_config(tiny.config("roberta", hidden_size=64)).to(saved).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    flags = ["--output", output := tmp_path / "adapter", "--learning-rate", 0.01, "--num-train-epochs", 4, *flags]
    for topics, start in ((FIRST, [base, "--lora-rank", 4]), (SECOND, [output])):
        done = command("learn", "--train", write("rows.csv", tiny.rows(topics)), *flags, "--model", *start)
        assert done.status == 0, done.err
    assert trained == [({held}, {torch.float32})] * 2
    assert {values.dtype for values in load_file(output / "adapter_model.safetensors").values()} == {torch.float32}
    done = command("evaluate", "--model", output, "--data", write("all.csv", tiny.rows(FIRST + SECOND, 8, 5)), "--json")
    assert json.loads(done.out)["accuracy"] > 0.9


def test_a_large_model_that_is_trained_in_full_is_in_float32(command, write, decoder, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(frozen_base, "LARGE_MODEL", 1000)
    rows = write("rows.csv", texts(FIRST, count=3).remove_columns("label"))
    for name, flags in {"full": [], "adapter": ["--lora-rank", 2]}.items():
        command("learn", "--model", decoder, "--train", rows, "--output", tmp_path / name, *QUICKLY, *flags)
    assert trained == [(set(), {torch.float32}), ({torch.bfloat16}, {torch.float32})]


def test_four_bits_need_an_adapter_and_bitsandbytes(command, write, decoder, tmp_path, monkeypatch):
    rows = write("rows.csv", texts(FIRST, count=3).remove_columns("label"))
    flags = ["learn", "--model", decoder, "--train", rows, "--output", tmp_path / "out", "--load-in-4bit"]
    assert "Add --lora-rank" in command(*flags).err
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "bitsandbytes" else find(name))
    assert "hf-incremental[qlora]" in command(*flags, "--lora-rank", 2).err
