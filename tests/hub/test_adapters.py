import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, get_peft_model
from transformers import AutoModelForCausalLM

from hf_incremental import CheckpointError
from hf_incremental.checkpoint.adapters import is_adapter, load_adapter
from hf_incremental.checkpoint.locate import attach, find_state
from hf_incremental.checkpoint.save import save_checkpoint
from hf_incremental.checkpoint.sources import read_manifest
from tests import tiny
from tests.checkpoint.test_adapters import lora, taught, wrapped
from tests.checkpoint.test_task_types import language_model
from tests.tiny import FIRST, SECOND


@pytest.fixture
def base(hub, encoder):
    hub.create("ann/base", private=False).commit({path.name: path.read_bytes() for path in encoder.iterdir()})
    return "ann/base"


@pytest.mark.parametrize("rows", ["private", "none"])
def test_a_lora_classifier_continues_as_it_would_locally(hub, base, make_trainer, tmp_path, rows):
    model = get_peft_model(tiny.load(base), lora())
    trainer = make_trainer(model, tiny.rows(FIRST), {"hub_rows": rows}, hub_model_id="ann/intents", push_to_hub=True)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    models = [load_adapter(tmp_path / "adapter")]
    hub.log_in("bob")
    models.append(load_adapter("ann/intents"))
    models.append(
        AutoPeftModelForSequenceClassification.from_pretrained("ann/intents", num_labels=3, is_trainable=True)
    )
    for model in models:
        trainer = make_trainer(model, tiny.rows(SECOND), hub_model_id="bob/intents")
        trainer.train()
        assert tiny.accuracy(model, FIRST + SECOND) > 0.8
    here, there, stock = (tiny.logits(model, tiny.rows(FIRST + SECOND, 2)) for model in models)
    assert torch.equal(there, stock) and torch.equal(here, there) == (rows == "private")
    trainer.push_to_hub()
    assert find_state(load_adapter("bob/intents", "task-2")).labels == FIRST + SECOND


def test_the_command_hands_an_adapter_on(hub, base, command, write, tmp_path):
    def learn(model, topics, output, *flags):
        rows = write("rows.csv", tiny.rows(topics, 8))
        assert command("learn", "--model", model, "--train", rows, "--output", tmp_path / output, *flags).status == 0

    learn(base, FIRST, "intents", "--lora-rank", 2, "--push-to-hub")
    learn(tmp_path / "intents", SECOND, "here")
    hub.log_in("bob")
    learn("ann/intents@task-1", SECOND, "there")
    here, there = (read_manifest(str(tmp_path / name)) for name in ("here", "there"))
    assert (here["weights_checksum"], here["labels"]) == (there["weights_checksum"], FIRST + SECOND)


def test_a_lora_language_model_continues_as_it_would_locally(hub, make_trainer, tmp_path):
    language_model().save_pretrained(tmp_path / "gpt")
    hub.create("ann/gpt", False).commit({path.name: path.read_bytes() for path in (tmp_path / "gpt").iterdir()})
    first, second = (tiny.rows(topics, 8).remove_columns("label") for topics in (FIRST, SECOND))
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("ann/gpt"), lora("CAUSAL_LM"))
    trainer = make_trainer(model, first, hub_model_id="ann/writer")
    trainer.train()
    trainer.push_to_hub()
    card = hub.repos["ann/writer"].files()["README.md"].decode()
    assert "pipeline_tag: text-generation" in card and "## Labels" not in card
    here = load_adapter(tmp_path / "run")
    hub.log_in("bob")
    there = load_adapter("ann/writer")
    for model in (here, there):
        make_trainer(model, second).train()
    assert tiny.same_weights(tiny.weights(here), tiny.weights(there))
    assert len(find_state(there).tasks) == 2


def test_each_revision_of_an_adapter_finds_its_state(hub, base, push, tmp_path):
    model = wrapped(base)
    for tasks in (1, 2):
        save_checkpoint(taught(model, FIRST, tasks), tiny.tokenizer(), tmp_path / "adapter")
        assert push(model=tmp_path / "adapter").status == 0
    hub.log_in("bob")
    assert is_adapter("ann/intents") and not is_adapter(base)
    for tasks in (2, 1):
        stock = AutoPeftModelForSequenceClassification.from_pretrained(
            "ann/intents", revision=f"task-{tasks}", num_labels=3
        )
        assert len(find_state(stock).tasks) == tasks
    assert [len(find_state(load_adapter("ann/intents", revision)).tasks) for revision in (None, "task-1")] == [2, 1]


def test_an_adapters_base_fetches_no_code(hub, base, tmp_path):
    save_checkpoint(wrapped(base), tiny.tokenizer(), tmp_path / "adapter")
    config = json.loads(hub.repos[base].files()["config.json"]) | {"attn_implementation": "stranger/kernel"}
    hub.repos[base].commit({"config.json": json.dumps(config).encode()})
    with pytest.raises(CheckpointError, match="would fetch and run"):
        load_adapter(tmp_path / "adapter")


def test_a_local_base_is_neither_uploaded_nor_read(hub, base, encoder, push, tmp_path):
    save_checkpoint(wrapped(encoder), tiny.tokenizer(), tmp_path / "adapter")
    assert "is not on the Hub" in push(model=tmp_path / "adapter").err
    assert push("--base-model", base, model=tmp_path / "adapter").status == 0
    repo = hub.repos["ann/intents"]
    assert not [name for name, content in repo.files().items() if str(tmp_path).encode() in content]
    hub.log_in("bob")
    assert find_state(load_adapter("ann/intents")).labels == FIRST
    settings = json.loads(repo.files()["adapter_config.json"]) | {"base_model_name_or_path": str(encoder)}
    repo.commit({"adapter_config.json": json.dumps(settings).encode()})
    with pytest.raises(CheckpointError, match="names the local folder"):
        load_adapter("ann/intents")


def test_an_adapter_outlives_its_bases_next_task_and_never_replaces_it(hub, pushed, push, learn, tmp_path):
    model = get_peft_model(tiny.load("ann/intents"), lora())
    attach(model, find_state(model))
    save_checkpoint(taught(model, FIRST, tasks=2), tiny.tokenizer(), tmp_path / "adapter")
    assert "its own base model" in push("--overwrite", model=tmp_path / "adapter").err
    learn("ann/intents", SECOND).push_to_hub()
    assert find_state(load_adapter(tmp_path / "adapter")).labels == FIRST
