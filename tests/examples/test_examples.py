"""Every example, as examples/README.md runs it."""

import re
from pathlib import Path

from transformers import AutoConfig

from hf_incremental.checkpoint.sources import read_manifest
from tests.examples.conftest import ROOT


def test_demo(example):
    lines = re.findall(r"^(IncrementalTrainer|Plain fine-tuning) +(\d) +(-|\d+%) +\d+%$", example("demo.py"), re.M)
    assert [task for _, task, _ in lines] == [*"123123"]
    ours, plain = (int(old[:-1]) for _, task, old in lines if task == "3")
    assert ours > plain


def test_finetune(example):
    printed = example("finetune.py", "--num_train_epochs", 1)
    assert AutoConfig.from_pretrained("outputs/finetune").num_labels == 8
    assert len(read_manifest("outputs/finetune")["tasks"]) == 2
    assert re.search(r"old_accuracy_before += ", printed)


def test_ssfn_images(example):
    printed = example("ssfn_images.py", "--images", 4)
    shapes = re.findall(r"^(\w+): \d of 5", printed, re.M)
    assert sorted(read_manifest("outputs/shapes")["labels"]) == sorted(shapes) and len(shapes) == 4


def test_language_lora(example):
    printed = example("language_lora.py", "--epochs", 1)
    assert Path("outputs/language/adapter_config.json").exists()
    before, after = re.search(r"loss of task 2 from (\S+) to (\S+)", printed).groups()
    assert float(after) < float(before)
    assert "loss of task 1" in printed


def test_train_in_one_process(example):
    assert example("accelerate/train.py", "--num_train_epochs", 1).count("with a world size of 1") == 2
    assert len(read_manifest("outputs/accelerate")["labels"]) == 8


def test_continue_from_hub(example, hub):
    hub.log_in("acme")
    assert "acme/support@task-2 knows" in example("continue_from_hub.py")
    assert hub.repos["acme/support"].private
    assert [len(read_manifest(f"acme/support@task-{task}")["labels"]) for task in (1, 2)] == [4, 8]


def test_no_example_lacks_a_test():
    scripts = {script.relative_to(ROOT / "examples").as_posix() for script in ROOT.glob("examples/**/*.py")}
    # tests/serving runs the server.
    assert scripts - {"serve.py"} == set(
        re.findall(r'example\("(\S+\.py)"', Path(__file__).read_text(encoding="utf-8"))
    )
