import gc
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast, ViTImageProcessorPil

from tests import tiny
from tests.hub.conftest import command, hub  # noqa: F401

ROOT = Path(__file__).parents[2]


def code_blocks(page):
    """The language and the code of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def command_lines(code):
    """The words of each shell line, without its comment and whatever takes its output."""
    lines = (shlex.split(re.split(r" [>|] ", line)[0], comments=True) for line in code.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


def _tokenizer():
    core = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    files = [str(file) for file in sorted(ROOT.glob("examples/data/task?.csv"))]
    core.train(files, trainers.WordLevelTrainer(min_frequency=3, special_tokens=tiny.VOCABULARY[:4]))
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "bos_token": "[CLS]", "eos_token": "[SEP]"}
    return PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Tiny models in folders that are named like the real ones, which Transformers prefers to the Hub."""
    folder, tokenizer = tmp_path_factory.mktemp("stand_ins"), _tokenizer()
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 64}
    vision = AutoConfig.for_model("dinov2", hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    sentiment = tiny.classifier(id2label={0: "NEGATIVE", 1: "POSITIVE"}, **sizes)
    # A bias that has left zero marks a head as trained.
    torch.nn.init.constant_(sentiment.classifier.bias, 0.01)
    parts = {
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (sentiment, tokenizer),
        "sentence-transformers/all-MiniLM-L6-v2": (AutoModel.from_config(tiny.config(**sizes)), tokenizer),
        "distilbert/distilgpt2": (AutoModelForCausalLM.from_config(tiny.config("gpt2", **sizes)), tokenizer),
        "facebook/dinov2-small": (AutoModel.from_config(vision), ViTImageProcessorPil(size=28)),
    }
    for name, (model, processor) in parts.items():
        model.save_pretrained(folder / name)
        processor.save_pretrained(folder / name)
    return folder


@pytest.fixture(autouse=True)
def _checkout(stand_ins, tmp_path, monkeypatch):
    """A working folder with `examples/` and the stand-ins."""
    for source in (ROOT / "examples", *stand_ins.iterdir()):
        (tmp_path / source.name).symlink_to(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    # `Trainer` collects garbage at each start, which takes longer than these tasks do.
    gc.freeze()
    yield
    gc.unfreeze()
    transformers.logging.set_verbosity(verbosity)
    if bars:
        transformers.logging.enable_progress_bar()


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example with each command line that examples/README.md gives for it, and returns what they print."""

    def run(name, *flags):
        blocks = code_blocks(ROOT / "examples" / "README.md")
        lines = [words for _, code in blocks for words in command_lines(code)]
        calls = [words[1:] for words in lines if words[:2] == ["python", f"examples/{name}"]]
        assert calls
        for call in calls:
            monkeypatch.setattr(sys, "argv", [*call, *map(str, flags)])
            runpy.run_path(call[0], run_name="__main__")
        return capsys.readouterr().out

    return run
