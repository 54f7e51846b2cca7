"""The rules of the layout, and what importing the package costs."""

import ast
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from transformers import Trainer

import hf_incremental
from hf_incremental import attach_ssfn_head
from hf_incremental.backend import private
from hf_incremental.tasks import task_types
from tests import tiny

ROOT = Path(hf_incremental.__file__).parent
SOURCES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text() for path in ROOT.rglob("*.py")}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_incremental."):
            module = node.module.removeprefix("hf_incremental.")
            for names in ([f"{module}.{alias.name}", module, f"{module}.__init__"] for alias in node.names):
                yield next(name for name in names if name in SOURCES)


@pytest.mark.parametrize("level", [lambda name: name, lambda name: name.partition(".")[0]], ids=["modules", "folders"])
def test_imports_point_one_way(level):
    graph = defaultdict(set)
    for name, source in SOURCES.items():
        graph[level(name)] |= set(map(level, imports(source))) - {level(name)}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index(level("data.examples")) < order.index(level("tasks.base")) < order.index(level("trainer.task"))


def test_only_the_backend_makes_private_calls():
    pattern = r"\btorch(\.\w+)*\._[a-z]|torch\.ops|(?<!self)\._version\b"
    pattern += "|_forward_(pre_)?hooks|_orig_mod|_original_forward|_is_accel"
    assert {name for name, source in SOURCES.items() if re.search(pattern, source)} == {"backend.private"}


def test_only_tasks_asks_for_a_task_type():
    names = "|".join(one.name for one in task_types())
    classes = "|".join(one.__name__ for one in task_types())
    pattern = rf'(==|!=| in) \(?"({names})"|"({names})": "|isinstance\([^)]*\b({classes}|LanguageTask|SequenceTask)\b'
    assert not [
        name for name, source in SOURCES.items() if not name.startswith("tasks.") and re.search(pattern, source)
    ]


@pytest.mark.parametrize(
    "config", [{"protect": "ewc"}, {"protect": "shutoff"}, {"protect": "shutoff", "shutoff_mode": "hard"}]
)
def test_the_plain_path_gives_the_same_weights(make_trainer, first_task, monkeypatch, config):
    class WithoutPrivateCalls:
        def __getattr__(self, name):
            return getattr(torch, name.removeprefix("_") + "_missing" if name.startswith("_") else name)

    models = [tiny.load(first_task), tiny.load(first_task)]
    for model in models:
        make_trainer(model, tiny.rows(tiny.SECOND), config, optim="sgd", learning_rate=0.05).train()
        monkeypatch.setattr(private, "torch", WithoutPrivateCalls())
        monkeypatch.setattr("hf_incremental.strategies.shutoff.activations.version", lambda _: None)
    torch.testing.assert_close(*(model.bert.state_dict() for model in models), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", hf_incremental.__all__)
def test_a_public_name_is_listed_and_shows_how_to_call_it(name):
    value = getattr(hf_incremental, name)
    assert name in dir(hf_incremental)
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    signature, text = inspect.signature(value), inspect.getdoc(value)
    assert "Example:" in text
    # An annotation that names what only a type checker imports would raise here.
    assert all(inspect.signature(method) for _, method in inspect.getmembers(value, inspect.isfunction))
    if name != "IncrementalTrainer":
        assert all(parameter in text.partition("Args:")[2] for parameter in signature.parameters)
    if inspect.isfunction(value) and signature.return_annotation is not None:
        assert "Returns:" in text


def test_the_trainer_shows_all_of_trainers_arguments():
    stock = list(inspect.signature(Trainer).parameters)
    assert list(inspect.signature(hf_incremental.IncrementalTrainer).parameters)[: len(stock)] == stock


@pytest.mark.parametrize(
    "start",
    [
        "import hf_incremental, transformers; assert 'torch' not in sys.modules",
        "from transformers import Trainer, pipeline; import hf_incremental",
    ],
)
def test_importing_loads_no_torch_and_lets_transformers_load_an_ssfn_model(make_trainer, tmp_path, start):
    trainer = make_trainer(attach_ssfn_head(tiny.classifier().bert, width=32), tiny.rows(tiny.FIRST))
    trainer.train()
    trainer.save_model()
    use = "from transformers import pipeline; print(pipeline('text-classification', sys.argv[1])('boata')[0]['label'])"
    command = [sys.executable, "-c", f"import sys; {start}; {use}", trainer.args.output_dir]
    assert subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT.parent).stdout == "boat\n"
