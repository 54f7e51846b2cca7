"""Language models that are sharded from their loading on. One process runs the same on a whole model."""

import copy
import ctypes
import platform
import shutil
import threading
from contextlib import contextmanager
from functools import partial

import peft
import torch
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, Trainer, TrainerCallback

from hf_incremental import IncrementalError, load_adapter
from hf_incremental.backend.sharding import local
from tests import tiny
from tests.chat import tiny_chat
from tests.distributed.scenarios import Sharding, outcome
from tests.tiny import FIRST
from tests.trainer.test_language import language_model, texts, tokenizer

SCENARIOS = {}
CAN_RUN = hasattr(FSDPModule, "reset_iter_state") and hasattr(Trainer, "_sync_replicated_trainable_parameters")
LORA = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": "all-linear"}
SIZES = {
    "t5": {"dropout_rate": 0, "max_position_embeddings": 12},
    "small": {"num_hidden_layers": 2, "max_position_embeddings": 12},
    # Its weights stand out from all else in memory.
    "large": {"num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 4},
}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def write_models(folder, chat_model):
    """They pass for trained ones, and so generate rows."""
    shutil.copytree(chat_model, folder / "chat")
    for name, sizes in SIZES.items():
        model = language_model("t5" if name == "t5" else "llama", tie_word_embeddings=name != "large", **sizes)
        torch.nn.init.normal_(next(one for one in model.parameters() if one.ndim == 1), 1, 0.1)
        # Loading converts them, and so cannot leave them in the file's pages, which `heap_peak` would not see.
        model.bfloat16().save_pretrained(folder / name)


def sharding(place):
    return {"distributed_config": {"fsdp_size": 2}} if place.processes > 1 else {}


def load(place, folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **sharding(place))


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


def learn(place, model, topics, config=None, count=3, options=None, **args):
    options = {"processing_class": tokenizer()} | (options or {})
    trainer = place.trainer(model, texts(topics, count=count), {"generated_rows": 6} | (config or {}), options, **args)
    trainer.train()
    return trainer


def chat(place, model, topics, **args):
    options, rows = {"processing_class": tiny_chat.tokenizer()}, tiny_chat.dataset(topics, count=13)
    trainer = place.trainer(model, rows, {"generated_rows": 8}, options, **args)
    trainer.train()
    return trainer


def chat_outcome(model):
    """To the tiny vocabulary many requests are the same, and rounding decides which of those is named the worst."""
    found = copy.deepcopy(outcome(model))
    for drift in (task["drift"] for task in found["tasks"]):
        drift["worst"] = [one["divergence"] for one in drift.get("worst", ())]
    return found


@scenario
def chat_in_full(place, models):
    chat(place, model := load(place, models / "chat"), tiny_chat.NEW, batch=4).save_model(place.folder / "saved")
    return chat_outcome(model)


@scenario
def chat_with_an_adapter(place, models):
    """Its second task starts from the files of the first."""
    model = with_lora(load(place, models / "chat"))
    chat(place, model, tiny_chat.NEW, gradient_accumulation_steps=2).save_model(place.folder / "one")
    model = load_adapter(place.folder / "one", dtype=torch.float32, **sharding(place))
    chat(place, model, tiny_chat.NEWER).save_model(place.folder / "saved")
    return chat_outcome(model)


@scenario
def ending_on_the_best_checkpoint(place, models):
    args = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    args |= {"save_only_model": True, "load_best_model_at_end": True, "greater_is_better": True}
    model, options = load(place, models / "small"), {"eval_dataset": texts(FIRST, seed=3, count=2)}
    trainer = learn(place, model, FIRST, {"protect": "ewc"}, options=options, per_device_eval_batch_size=3, **args)
    assert trainer.state.best_global_step == 1
    trainer.save_model(place.folder / "saved")
    return outcome(model)


@scenario
def through_fully_shard(place, models):
    """The embeddings belong to the outermost unit, and the adapter is sharded too. Only one process generates."""
    model = with_lora(AutoModelForCausalLM.from_pretrained(models / "small", dtype=torch.float32))
    for unit in [*model.get_decoder().layers, model] if place.processes > 1 else ():
        fully_shard(unit, reshard_after_forward=True)
    config = {"shutoff_mode": "hard", "shutoff_share": 0.5, "generated_rows": 4}
    learn(place, model, FIRST, config, gradient_accumulation_steps=2).save_model(place.folder / "saved")
    return outcome(model)


@scenario
def loaded_on_the_main_process(place, models):
    """Accelerate's `cpu_ram_efficient_loading`, for a model whose encoder runs apart when it generates."""
    model = AutoModelForSeq2SeqLM.from_pretrained(models / "t5", dtype=torch.float32)
    if place.processes > 1:
        place.cls = type("OnMain", (Sharding,), {"loads_on_main": True})
        for parameter in model.parameters() if torch.distributed.get_rank() else ():
            parameter.data.zero_()
    learn(place, model, FIRST).save_model(place.folder / "saved")
    return outcome(model)


def failures(place, models):
    """Each error, and whether the model is as it was. It then learns as if nothing had happened."""

    class Poison(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            local(model.model.layers[0].mlp.up_proj.weight).mul_(torch.nan if args.process_index else 1)

    def attempt(action):
        try:
            action()
        except (IncrementalError, RuntimeError) as error:
            return str(error), all(map(torch.equal, before, map(local, model.parameters()), strict=True))
        return None

    def breaks(layer, *_):
        if layer.training:
            raise RuntimeError("out of order")

    model = load(place, models / "small")
    before = [local(parameter).clone() for parameter in model.parameters()]
    task = partial(learn, place, model, FIRST, {"generated_rows": 0, "protect": "none"}, max_steps=1)
    found = {"NaN": attempt(lambda: task(options={"callbacks": [Poison]}))}
    with model.model.layers[1].mlp.register_forward_hook(breaks):
        found["out of order"] = attempt(task)
    found["save_only_model"] = attempt(
        lambda: learn(place, fully_shard(language_model("llama")), FIRST, save_strategy="epoch")
    )
    found["Only a language model"] = attempt(lambda: place.trainer(fully_shard(tiny.classifier()), None))
    fully_shard((partly := language_model("llama")).model.layers[0])
    found["Only parts"] = attempt(lambda: place.trainer(partly, None))
    trainer = task()
    before = [local(parameter).clone() for parameter in model.parameters()]
    found["config.json"] = attempt(lambda: trainer.save_model(models / "small/config.json/below"))
    trainer.save_model(place.folder / "saved")
    return found


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h"]]


@contextmanager
def heap_peak(found, name):
    """The most bytes that the C library has handed out, beyond those at the start. It is read every 10 ms."""
    read, done = ctypes.PyDLL(None).mallinfo2, threading.Event()
    read.restype = _Heap

    def in_use():
        heap = read()
        return heap.used + heap.mapped

    def watch():
        while not done.wait(0.01):
            found[name] = max(found[name], in_use() - start)

    found[name], start = 0, in_use()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        found[name] = max(found[name], in_use() - start)


def memory(place, models):
    """Peaks as shares of the weights. The last step shows that the measure would see a whole model."""
    if platform.libc_ver()[0] != "glibc":
        return None
    found, config, args = {}, {"generated_rows": 2, "protect": "none"}, {"count": 1, "batch": 2, "max_steps": 1}
    with heap_peak(found, "all of a task with LoRA"):
        model = with_lora(load(place, models / "large"))
        learn(place, model, FIRST, config, **args).save_model(place.folder / "adapter")
    with heap_peak(found, "loading"):
        full = load(place, models / "large")
    with heap_peak(found, "a task in full"):
        trainer = learn(place, full, FIRST, config, gradient_accumulation_steps=2, **args)
    with heap_peak(found, "saving"):
        trainer.save_model(place.folder / "full")
    with heap_peak(found, "stock saving"):
        full.save_pretrained(place.folder / "stock")
    return {name: peak / (4 * full.num_parameters()) for name, peak in found.items()}
