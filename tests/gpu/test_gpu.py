"""One GPU gives what the CPU does, in every precision, and never makes the host wait."""

import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import TrainerCallback

import hf_incremental
from hf_incremental import attach_ssfn_head
from hf_incremental.cli import main
from hf_incremental.strategies.shutoff.pull_back import HeldWeights
from tests import tiny
from tests.distributed.scenarios import SCENARIOS, Place, assert_same, unlabeled
from tests.distributed.test_two_processes import LOOPBACK, free_port
from tests.strategies.test_pull_back import check_a_skipped_step
from tests.tiny import FIRST, SECOND
from tests.trainer import test_task_types as types
from tests.trainer.test_language import language_model, texts, tokenizer

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
# Generated rows come from the device's own random numbers. The paper's update on one row magnifies rounding errors
# without bound, so it has a test of its own.
COMPARABLE = [name for name in SCENARIOS if name not in ("causal_lm", "ssfn_lwf")]


@pytest.mark.parametrize("name", COMPARABLE)
def test_the_gpu_matches_the_cpu(tmp_path, name):
    found, expected = (SCENARIOS[name](Place(tmp_path / f"{cpu}", args={"use_cpu": cpu})) for cpu in (False, True))
    assert_same(found, expected, tolerance=3e-3)


def test_the_papers_update_matches_the_cpus(make_trainer):
    found = []
    for cpu in (False, True):
        model = attach_ssfn_head(tiny.classifier().base_model, width=32, num_layers=2, update="lwf")
        for topics in (FIRST, SECOND):
            make_trainer(model, tiny.rows(topics, 200), use_cpu=cpu).train()
        found.append(tiny.logits(model.cpu(), tiny.rows(FIRST + SECOND, 3, seed=5)))
    assert_same(*found, tolerance=3e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_updates_match_the_cpus(dtype):
    weights, anchors = ([torch.randn(shape).to(dtype) for shape in [(3,), (700, 41), (256,)]] for _ in range(2))
    masks, betas, found = [torch.rand(values.shape) < 0.5 for values in weights], torch.rand(3) / 4, []
    for device in ("cuda", "cpu"):
        own, *others = ([values.to(device, copy=True) for values in part] for part in (weights, anchors, masks))
        held, gradients = HeldWeights(own, *others), [torch.ones_like(values) for values in own]
        held.pull(betas, 0)
        pulled = [values.clone() for values in own]
        held.restore()
        held.zero(gradients)
        found.append([values.cpu() for values in (*pulled, *own, *gradients)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_unlabelled_inputs(tmp_path, precision):
    assert unlabeled(Place(tmp_path, args={"use_cpu": False, precision: True}))["labels"] == ["no", "yes", "drum"]


def tasks(name):
    """A model, the rows of two tasks, and the processor."""
    topics = FIRST, SECOND
    if name in ("resnet", "vit"):
        model, processor = types.image_model(name)
        return model, [types.pictures(colours) for colours in (["red", "green"], ["blue", "grey"])], processor
    if name in ("llama", "gpt2", "t5", "bert", "lora"):
        model = language_model("llama" if name == "lora" else name)
        if name == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        return model, list(map(texts, topics)), tokenizer()
    model, rows = {
        "classifier": (tiny.classifier(), tiny.rows),
        "ssfn": (attach_ssfn_head(tiny.classifier().base_model), tiny.rows),
        "multi-label": (tiny.classifier(problem_type="multi_label_classification"), types.with_two_topics),
        "regression": (tiny.classifier(num_labels=1), types.scored),
        "tagger": (transformers.AutoModelForTokenClassification.from_config(tiny.config()), types.tagged),
    }[name]
    return model, list(map(rows, topics)), tiny.tokenizer()


TYPES = ["classifier", "multi-label", "regression", "tagger", "resnet", "vit", "llama", "gpt2", "t5", "bert", "lora"]


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bfloat16 weights"])
@pytest.mark.parametrize("name", [*TYPES, "ssfn"])
def test_half_precision_learns_as_full_precision_does(make_trainer, name, precision):
    found = []
    for is_half in (False, True):
        torch.manual_seed(0)
        model, rows, processor = tasks(name)
        args = {"fp16" if precision == "fp16" else "bf16": is_half}
        model = model.bfloat16() if is_half and "weights" in precision else model
        for task in rows:
            options, config = {"processing_class": processor}, {} if name == "ssfn" else {"protect": "shutoff"}
            make_trainer(model, task, config, trainer_kwargs=options, use_cpu=False, num_train_epochs=6, **args).train()
        assert model.device.type == "cuda"
        found.append([types.metrics_of(model, task, processor) for task in rows])
    for full, half in zip(*found, strict=True):
        if "loss" in full:
            assert half["loss"] < 1.2 * full["loss"] + 0.1
        else:
            assert half.get("f1", half["accuracy"]) > full.get("f1", full["accuracy"]) - 0.15


class Waits(TrainerCallback):
    """Notes the line behind each wait for the GPU, within steps. Adaptation's few checks come between steps."""

    def __init__(self):
        self.lines = set()

    def on_step_begin(self, args, state, control, **kwargs):
        torch.cuda.set_sync_debug_mode("warn" if state.global_step else "default")

    def on_step_end(self, args, state, control, **kwargs):
        torch.cuda.set_sync_debug_mode("default")

    def note(self, message, *_):
        if "synchronizing" in str(message):
            frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
            caller = [frame for frame in frames if frame.filename != __file__ and "warnings" not in frame.filename][-1]
            self.lines.add((caller.filename, caller.lineno))


@pytest.mark.parametrize(
    ("name", "config", "precision"),
    [
        *((name, {"protect": "shutoff"}, "bf16") for name in TYPES),
        ("classifier", {"protect": "shutoff", "shutoff_mode": "hard", "distill": "logits"}, "bf16"),
        ("llama", {"protect": "ewc", "distill": "none"}, "fp16"),
        ("llama", {"protect": "shutoff"}, "fp16"),
    ],
)
def test_a_step_has_no_host_synchronisation_of_ours(make_trainer, name, config, precision):
    (model, (first, second), processor), waits = tasks(name), Waits()
    options, args = (
        {"processing_class": processor},
        {"use_cpu": False, precision: True, "gradient_accumulation_steps": 2},
    )
    make_trainer(model, first, trainer_kwargs=options, **args).train()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = waits.note
        make_trainer(model, second, config, trainer_kwargs=options | {"callbacks": [waits]}, **args).train()
    # `Trainer` itself looks at each loss, which shows that waits are seen.
    assert any(file.endswith("transformers/trainer.py") for file, _ in waits.lines)
    assert not [line for line in waits.lines if line[0].startswith(str(Path(hf_incremental.__file__).parent))]


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_float16_step_pulls_nothing_back(fused):
    check_a_skipped_step("cuda", fused)


@pytest.mark.parametrize("method", ["ssfn", "finetune"])
def test_the_command(tmp_path, capsys, method):
    tiny.classifier().base_model.save_pretrained(model := tmp_path / "encoder")
    tiny.tokenizer().save_pretrained(model)
    torch.cuda.reset_peak_memory_stats()
    for number, topics in enumerate([FIRST, SECOND]):
        tiny.rows(topics).to_csv(rows := tmp_path / f"{number}.csv")
        flags = ["--model", model, "--train", rows, "--output", model := tmp_path / f"{number}", "--method", method]
        assert main(["learn", *map(str, flags)]) == 0
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    tiny.rows(FIRST + SECOND, seed=9).to_csv(rows)
    capsys.readouterr()
    assert main(["evaluate", "--model", str(model), "--data", str(rows), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.9


@pytest.mark.parametrize(("config", "processes"), [("ddp", 2), ("fsdp2", 1)])
def test_the_example_configurations(tmp_path, config, processes):
    """DDP's two processes share the GPU through gloo, since NCCL would need one for each."""
    meeting = [f"--num_processes={processes}", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    command = ["-m", "accelerate.commands.launch", f"--config_file=examples/accelerate/{config}.yaml", *meeting]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": "0", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
    program = ["-m", "tests.gpu.job", tmp_path, config]
    subprocess.run([sys.executable, *command, *program], cwd=ROOT, env=environment, check=True)
    for name, found in torch.load(tmp_path / "found.pt").items():
        assert_same(found, SCENARIOS[name](Place(tmp_path / name, args={"use_cpu": False})), 3e-3, name)
