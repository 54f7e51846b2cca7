import gc
import os
import tempfile

# Before anything imports the Hub client: no test may reach a network.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"
# Saving an adapter leaves a note there.
os.environ["HF_ASSETS_CACHE"] = (_ASSETS := tempfile.TemporaryDirectory()).name
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from transformers import TrainingArguments

from hf_incremental import IncrementalConfig, IncrementalTrainer
from tests import tiny
from tests.chat import tiny_chat


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Each `Trainer.train` collects garbage, which would walk all imported modules and take most of a test's time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    # Triton reports its frozen objects as leaks at exit.
    gc.unfreeze()


def _trainer(folder, model, rows, config=None, cls=IncrementalTrainer, trainer_kwargs=None, **args):
    defaults = {
        "learning_rate": 3e-3,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 16,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    kwargs = {"processing_class": tiny.tokenizer()} | (trainer_kwargs or {})
    if config is not None:
        kwargs["incremental"] = IncrementalConfig(**config)
    return cls(model=model, args=TrainingArguments(str(folder), **(defaults | args)), train_dataset=rows, **kwargs)


@pytest.fixture
def make_trainer(tmp_path):
    """make_trainer(model, rows, config={...}, **training_arguments)"""
    return lambda *args, **kwargs: _trainer(tmp_path / "run", *args, **kwargs)


@pytest.fixture(scope="session")
def first_task(tmp_path_factory):
    """A checkpoint that knows apple, boat and cloud. Tests must not change it."""
    folder = tmp_path_factory.mktemp("first_task")
    trainer = _trainer(folder, tiny.classifier(), tiny.rows(tiny.FIRST))
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture(scope="session")
def stock_model(tmp_path_factory):
    """The same labels, learned by a stock `Trainer`."""
    from transformers import Trainer

    folder = tmp_path_factory.mktemp("stock")
    rows = tiny.tokenized(tiny.rows(tiny.FIRST)).class_encode_column("label")
    model = tiny.classifier(id2label=dict(enumerate(tiny.FIRST)))
    trainer = _trainer(folder, model, rows, cls=Trainer, num_train_epochs=10)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a stock chat model. Tests must not change it."""
    tiny_chat.pretrain(folder := tmp_path_factory.mktemp("chat"))
    return folder
