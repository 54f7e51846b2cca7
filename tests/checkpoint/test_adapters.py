import json
import os
import shutil
from dataclasses import asdict

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

from hf_incremental import CheckpointError, IncrementalConfig
from hf_incremental.checkpoint.adapters import adapter_config_of, is_adapter, load_adapter
from hf_incremental.checkpoint.fingerprint import fingerprinted
from hf_incremental.checkpoint.locate import attach, attached, find_state, learned_labels
from hf_incremental.checkpoint.save import save_checkpoint
from hf_incremental.data.labels import model_labels
from hf_incremental.state import State
from tests import tiny
from tests.histories import entry
from tests.tiny import FIRST, SECOND

ROWS = tiny.rows(FIRST, 2)


def lora(kind="SEQ_CLS"):
    return LoraConfig(task_type=kind, r=2, fan_in_fan_out=kind == "CAUSAL_LM")


def taught(model, labels, tasks=1):
    """Moves the adapter, and gives the model the least that a state holds."""
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.normal_(std=0.1)
    task = "classification" if labels else "causal-lm"
    history = [entry(None)] * tasks
    attach(model, fingerprinted(State("finetune", task, labels, asdict(IncrementalConfig()), history), model))
    return model


def wrapped(base, labels=FIRST, **options):
    model = tiny.load(base, id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True)
    return taught(get_peft_model(model, lora(), **options), labels)


@pytest.fixture
def base(tmp_path):
    AutoModel.from_config(tiny.config()).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def saved(base, tmp_path):
    save_checkpoint(wrapped(base), tiny.tokenizer(), tmp_path / "adapter")
    return tmp_path / "adapter"


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["default", "mine"])
def test_a_grown_head_loads_again_with_its_labels(stock_model, tmp_path, name):
    model = wrapped(stock_model, FIRST + SECOND, adapter_name=name)
    save_checkpoint(model, tiny.tokenizer(), tmp_path / "adapter")
    assert is_adapter(tmp_path / "adapter") and not is_adapter(stock_model)
    assert not (tmp_path / "adapter" / "README.md").exists()
    assert list(adapter_config_of(tmp_path / "adapter").id2label.values()) == FIRST + SECOND
    loaded = load_adapter(tmp_path / "adapter")
    assert torch.equal(tiny.logits(loaded, ROWS), tiny.logits(model, ROWS))
    assert model_labels(loaded) == find_state(loaded).labels == FIRST + SECOND
    assert any(parameter.requires_grad for parameter in loaded.parameters())


def test_pefts_own_loader_finds_the_state_and_gets_the_names(saved):
    model = AutoPeftModelForSequenceClassification.from_pretrained(saved, num_labels=3)
    assert find_state(model).labels == model_labels(model) == FIRST


def test_an_adapter_that_cannot_be_traced_is_no_fresh_start(saved, tmp_path):
    moved = saved.rename(tmp_path / "moved")
    model = AutoPeftModelForSequenceClassification.from_pretrained(moved, num_labels=3)
    with pytest.raises(CheckpointError, match="incremental_state"):
        find_state(model)
    assert find_state(model, near=[None, tmp_path, moved]).labels == FIRST
    assert find_state(model, moved).labels == find_state(load_adapter(moved)).labels == FIRST


def test_the_same_task_on_a_copy_of_the_base_leaves_the_first_adapter_loadable(base, tmp_path):
    bases = {"first": base, "second": shutil.copytree(base, tmp_path / "copy")}
    for name, folder in bases.items():
        torch.manual_seed(0)
        save_checkpoint(wrapped(folder), None, tmp_path / name)
    first, second = (load_adapter(tmp_path / name) for name in bases)
    assert find_state(first).id == find_state(second).id
    assert [first.config.name_or_path, second.config.name_or_path] == list(map(str, bases.values()))


def test_an_adapters_state_wins_over_its_bases(first_task, tmp_path):
    settings = lora()
    model = get_peft_model(tiny.load(first_task), settings)
    assert len(find_state(model).tasks) == 1
    save_checkpoint(taught(model, FIRST, tasks=2), None, tmp_path / "adapter")
    assert attached(model.get_base_model()) is attached(model)
    assert len(find_state(AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter")).tasks) == 2
    assert len(find_state(get_peft_model(tiny.load(first_task), settings)).tasks) == 1


def test_a_language_model_with_added_tokens(tmp_path):
    AutoModelForCausalLM.from_config(tiny.config("gpt2")).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["new"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.warns(UserWarning, match="resized"):
        save_checkpoint(taught(get_peft_model(model, lora("CAUSAL_LM")), []), tokenizer, tmp_path / "adapter")
    for load in (load_adapter, AutoPeftModelForCausalLM.from_pretrained):
        loaded = load(tmp_path / "adapter")
        assert learned_labels(loaded, find_state(loaded)) == []
        assert torch.equal(tiny.logits(loaded, ROWS), tiny.logits(model, ROWS))


def test_an_adapter_from_peft_alone_loads_once_its_local_base_is_named(base, tmp_path):
    model = get_peft_model(tiny.load(base, num_labels=4), lora())
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=r"local folder.*base_model"):
        load_adapter(tmp_path / "adapter")
    loaded = load_adapter(tmp_path / "adapter", base_model=base)
    assert torch.equal(tiny.logits(loaded, ROWS), tiny.logits(model, ROWS))
    assert find_state(loaded) is None


def test_an_adapter_chooses_no_module_folder_or_pickle(saved, first_task):
    edit(saved, megatron_config={"a": 1}, megatron_core="this")
    with pytest.raises(CheckpointError, match="megatron_config"):
        load_adapter(saved)
    edit(saved, megatron_config=None)
    (saved / "adapter_model.safetensors").rename(saved / "adapter_model.bin")
    with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors"):
        load_adapter(saved)
    edit(saved, base_model_name_or_path=str(first_task))
    with pytest.raises(CheckpointError, match="was not saved here"):
        load_adapter(saved)


def test_an_adapter_and_a_whole_model_do_not_share_a_folder(saved, base):
    with pytest.raises(CheckpointError, match="holds a whole model"):
        save_checkpoint(wrapped(base), None, base)
    with pytest.raises(CheckpointError, match="holds an adapter"):
        save_checkpoint(tiny.classifier(), None, saved)


def test_the_adapter_is_whole_after_every_change_to_its_folder(saved, base, tmp_path, monkeypatch):
    second, moments = wrapped(base, FIRST + SECOND), []

    def copying(operation):
        def run(*args, **kwargs):
            moments.append(shutil.copytree(saved, tmp_path / f"moment{len(moments)}"))
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        save_checkpoint(second, tiny.tokenizer(), saved)
    found = [len(find_state(load_adapter(moment)).labels) for moment in [*moments, saved]]
    assert found == sorted(found) and set(found) == {3, 5}
    for moment, labels in list(zip(moments, found, strict=False))[::2]:
        stock = AutoPeftModelForSequenceClassification.from_pretrained(moment, num_labels=labels)
        assert len(find_state(stock, moment).labels) == labels
        save_checkpoint(second, tiny.tokenizer(), moment)
        assert not list(moment.glob(".incremental-saving-*"))
