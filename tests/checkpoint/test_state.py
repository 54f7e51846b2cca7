import json
import shutil

import pytest
import torch

from hf_incremental import CheckpointError, add_labels
from hf_incremental.checkpoint.locate import find_state
from tests import tiny
from tests.tiny import FIRST, SECOND

STATE_FILES = ["importance.safetensors", "ledger.parquet", "manifest.json", "replay.parquet", "statistics.safetensors"]


@pytest.fixture
def folder(first_task, tmp_path):
    return shutil.copytree(first_task, tmp_path / "copy")


def names(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_the_layout(first_task):
    manifest = json.loads((first_task / "incremental" / "manifest.json").read_text())
    assert names(first_task) == [
        "config.json",
        "incremental",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert names(first_task / "incremental") == STATE_FILES
    assert (manifest["format_version"], manifest["labels"]) == (2, FIRST)
    assert (manifest["tasks"][0]["rows"], manifest["tasks"][0]["world_size"]) == (90, 1)
    assert str(first_task) not in json.dumps(manifest)


def test_the_size_does_not_follow_the_number_of_tasks(make_trainer, folder):
    def size():
        return sum(path.stat().st_size for path in folder.glob("incremental/*.safetensors"))

    before, trainer = size(), make_trainer(tiny.load(folder), tiny.rows(FIRST, seed=1))
    trainer.train()
    trainer.save_model(folder)
    assert size() == before


def test_rows_and_importance_that_are_turned_off_leave_the_folder(make_trainer, folder):
    trainer = make_trainer(tiny.load(folder), tiny.rows(SECOND), {"replay": "none", "protect": "none"})
    trainer.train()
    trainer.save_model(folder)
    assert [path.name for path in folder.rglob("*.parquet")] == ["ledger.parquet"]
    assert names(folder / "incremental") == ["ledger.parquet", "manifest.json", "statistics.safetensors"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fingerprint_survives_a_cast_growth_adapters_and_shards(first_task, tmp_path, dtype):
    model = tiny.load(first_task, dtype=dtype)
    add_labels(model, SECOND)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    model = tiny.load(tmp_path)
    model.bert.pooler.dense = torch.nn.Sequential(model.bert.pooler.dense, torch.nn.Linear(48, 48))
    assert find_state(model, first_task).labels == FIRST


def test_another_models_state_is_an_error(make_trainer, first_task, stock_model):
    with pytest.raises(CheckpointError, match="belongs to other weights"):
        make_trainer(tiny.load(stock_model), None, trainer_kwargs={"incremental_state": first_task})


def test_weights_trained_elsewhere_do_not_pass(first_task):
    model = tiny.load(first_task)
    model(torch.tensor([[2, 12, 13, 3]]), labels=torch.tensor([1])).loss.backward()
    torch.optim.Adam(model.bert.parameters(), 1e-4).step()
    with pytest.raises(CheckpointError, match="belongs to other weights"):
        find_state(model)


@pytest.mark.parametrize("name", ["classifier.weight", "bert.encoder.layer.0.output.dense.weight"])
@pytest.mark.parametrize("factor", [0.05, 1.05])
def test_rescaled_weights_are_other_weights(first_task, name, factor):
    model = tiny.load(first_task)
    model.get_parameter(name).data *= factor
    with pytest.raises(CheckpointError, match="other weights"):
        find_state(model)


@pytest.mark.parametrize("name", STATE_FILES)
@pytest.mark.parametrize("damage", ["truncated", "missing", "altered"])
def test_damage_is_named(folder, name, damage):
    path = folder / "incremental" / name
    content = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(content[:100] if damage == "truncated" else content.replace(b"1", b"0", 5))
    with pytest.raises(CheckpointError, match=name):
        find_state(tiny.load(folder))


def test_a_newer_format_asks_for_an_upgrade(folder):
    (folder / "incremental" / "manifest.json").write_text('{"format_version": 3}')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        find_state(tiny.load(folder))


def test_a_lost_state_is_an_error_until_the_user_waives_it(make_trainer, folder):
    shutil.rmtree(folder / "incremental")
    with pytest.raises(CheckpointError, match="needs its incremental state"):
        make_trainer(tiny.load(folder), None)
    trainer = make_trainer(
        tiny.load(folder), tiny.rows(SECOND), {"allow_forgetting": True}, trainer_kwargs={"incremental_state": "none"}
    )
    trainer.train()
    assert [task["labels_added"] for task in trainer.history] == [SECOND]


def test_a_checkpoint_from_the_middle_of_a_task_is_no_fresh_start(make_trainer, first_task, tmp_path):
    make_trainer(tiny.load(first_task), tiny.rows(SECOND), save_strategy="epoch").train()
    assert not list((tmp_path / "run").rglob("training_args.bin"))
    with pytest.raises(CheckpointError, match="middle of a task"):
        make_trainer(tiny.load(tmp_path / "run" / "checkpoint-6"), None)


def test_the_state_comes_from_the_hub_revision_that_was_loaded(make_trainer, first_task, tmp_path, monkeypatch):
    """Against the client's cache, which offline mode treats as the Hub."""
    cache = tmp_path / "cache"
    repository, old, new = cache / "models--team--intents", "a" * 40, "b" * 40
    shutil.copytree(first_task, repository / "snapshots" / old)
    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND))
    trainer.train()
    trainer.save_model(repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    assert len(find_state(tiny.load("team/intents")).tasks) == 2
    assert len(find_state(tiny.load("team/intents", revision=old)).tasks) == 1
    assert len(find_state(tiny.load(first_task), f"team/intents@{old}").tasks) == 1
    (repository / "snapshots" / new / "incremental" / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match="cannot be read"):
        find_state(tiny.load("team/intents"))
