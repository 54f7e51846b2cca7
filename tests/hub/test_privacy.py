"""What leaves the machine, and where it may go."""

import json

import pytest
import trl

from hf_incremental import CheckpointError, IncrementalConfig, IncrementalTrainerMixin
from hf_incremental.checkpoint.sources import read_manifest
from tests import tiny
from tests.checkpoint.test_task_types import language_model
from tests.hub.test_failures import NoSteps
from tests.tiny import SECOND
from tests.trainer import test_language as language

ROWS, LEDGER = "incremental/replay.parquet", "incremental/ledger.parquet"
CHECKPOINT = {
    *(".gitattributes", "README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    *(f"incremental/{name}" for name in ("manifest.json", "importance.safetensors", "statistics.safetensors")),
}


def rows_were_sent(hub):
    return any(blob.startswith(b"PAR1") for blob in hub.blobs.values())


def test_a_new_repository_is_private(pushed):
    assert pushed.private and set(pushed.files()) == CHECKPOINT | {ROWS, LEDGER}


def test_hashes_reach_a_public_repository_only_on_request_and_it_still_continues(hub, push, make_trainer, learn):
    model, repo = tiny.classifier(), hub.create("ann/intents", private=False)
    for rows in (tiny.rows(tiny.FIRST), tiny.rows(["boat"], 1, seed=1)):
        (trainer := make_trainer(model, rows, {"replay": "none"})).train()
    trainer.save_model()
    assert push(model=trainer.args.output_dir).status == 0
    assert set(repo.files()) == CHECKPOINT and not rows_were_sent(hub)
    assert not any(trainer.history[1]["digest"].encode() in blob for blob in hub.blobs.values())
    assert tiny.accuracy(learn("ann/intents").model, tiny.FIRST + SECOND) > 0.9
    assert push("--hub-rows", "public", model=trainer.args.output_dir).status == 0
    assert LEDGER in repo.files()


def test_rows_reach_a_public_repository_only_on_request(hub, push):
    assert "--hub-rows" in push("--public").err
    assert not hub.repos
    repo = hub.create("ann/intents", private=False)
    assert "is public" in push().err
    assert "already exists and is public" in push("--private", "--hub-rows", "none").err
    assert push("--hub-rows", "none").status == 0
    assert set(repo.files()) == CHECKPOINT and not rows_were_sent(hub)
    assert push("--hub-rows", "public").status == 0
    assert ROWS in repo.files()


def test_a_public_repository_is_refused_before_the_first_step(hub, make_trainer, folder):
    hub.create("ann/intents", private=False)
    trainer = make_trainer(tiny.load(folder), tiny.rows(SECOND), push_to_hub=True, hub_model_id="ann/intents")
    trainer.add_callback(NoSteps)
    with pytest.raises(CheckpointError, match="is public"):
        trainer.train()
    with pytest.raises(CheckpointError, match="is public"):
        trainer.push_to_hub()
    assert not hub.blobs


def test_a_checkpoint_that_keeps_no_rows_goes_on_in_a_public_repository(hub, learn, folder):
    repo = hub.create("ann/intents", private=False)
    learn(folder, config={"replay": "none"}, push_to_hub=True).save_model()
    learn("ann/intents", tiny.THIRD, push_to_hub=True).save_model()
    assert set(repo.files("task-3")) == CHECKPOINT and not rows_were_sent(hub)


def test_consent_is_not_inherited_but_its_refusal_is(hub, learn, folder, push, tmp_path):
    repo = hub.create("ann/intents", private=False)
    learn(folder, config={"hub_rows": "none"}).save_model()
    assert "without replay rows" in push(model=tmp_path / "run").out
    learn(tmp_path / "run", tiny.THIRD, config={"hub_rows": "public"}).push_to_hub()
    assert ROWS in repo.files()
    assert "is public" in push(model=tmp_path / "run").err
    with pytest.raises(CheckpointError, match="is public"):
        learn("ann/intents").push_to_hub()


def test_a_repository_that_turns_public_during_the_upload_gets_no_commit(hub, push):
    repo = hub.create("ann/intents", private=True)
    hub.faults["PUT "] = lambda: setattr(repo, "private", False)
    assert "is public" in push().err
    assert len(repo.commits) == 1


def test_rows_leave_the_branch_and_those_in_its_history_are_pointed_out(hub, pushed, push, learn, caplog):
    assert push("--hub-rows", "none").status == 0
    assert ROWS not in pushed.files("task-1") and "earlier commits" in caplog.text
    caplog.clear()
    learn("ann/intents", config={"replay": "none", "protect": "none"}).push_to_hub()
    assert "earlier commits" in caplog.text
    assert set(pushed.files()) == CHECKPOINT - {"incremental/importance.safetensors"} | {LEDGER}


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint", "all_checkpoints", "end"])
def test_only_the_finished_checkpoint_is_uploaded(hub, learn, folder, tmp_path, strategy):
    output = tmp_path / "run"
    output.mkdir()
    for name in ("train.csv", "README.md", "training_args.bin", ".env"):
        (output / name).write_text("stray secret")
    hub.log_in(None)
    options = {"push_to_hub": True, "hub_token": "hf_ann", "hub_private_repo": False, "hub_strategy": strategy}
    trainer = learn(folder, config={"hub_rows": "none"}, save_strategy="epoch", **options)
    repo = hub.repos["ann/intents"]
    assert list(repo.tags) == ([] if strategy == "end" else ["task-2"])
    trainer.save_model()
    assert len(repo.commits) == 2 and set(repo.files()) == CHECKPOINT and not rows_were_sent(hub)
    assert len(read_manifest("ann/intents")["tasks"]) == 2
    assert (output / ROWS).exists()
    for secret in (b"hf_ann", b"stray secret", str(tmp_path.parent).encode()):
        assert not [name for name, content in repo.files().items() if secret in content]


def test_paths_and_tokens_in_configurations_stay_here(hub, make_trainer, folder, tmp_path):
    model = tiny.load(folder)
    model.config.backbone = {"_name_or_path": str(tmp_path), "source_path": "team/encoder"}
    tokenizer = tiny.tokenizer(merges_file=f"{tmp_path}/merges.txt", token="hf_ann")
    make_trainer(model, None, trainer_kwargs={"processing_class": tokenizer}, hub_model_id="ann/intents").push_to_hub()
    assert str(tmp_path) in (tmp_path / "run" / "tokenizer_config.json").read_text()
    files = hub.repos["ann/intents"].files()
    assert not [name for name, content in files.items() if str(tmp_path).encode() in content or b"hf_ann" in content]
    assert json.loads(files["config.json"])["backbone"] == {"source_path": "team/encoder"}


def test_only_the_saving_process_writes_or_pushes(hub, learn, folder, tmp_path, monkeypatch):
    trainer = learn(folder)
    monkeypatch.setattr(type(trainer.args), "should_save", False)
    trainer.init_hf_repo()
    trainer.create_model_card()
    assert trainer.push_to_hub() is None
    assert not hub.requests and not list((tmp_path / "run").iterdir())


def test_sft_trainer_pushes_neither_its_own_files_nor_generated_rows(hub, tmp_path):
    class IncrementalSFT(IncrementalTrainerMixin, trl.SFTTrainer):
        pass

    pushing = {"push_to_hub": True, "hub_model_id": "ann/writer", "hub_strategy": "all_checkpoints", "save_steps": 1}
    args = trl.SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, max_steps=2, max_length=24, **pushing)
    language_model().save_pretrained(tmp_path / "base")
    IncrementalSFT(
        model=str(tmp_path / "base"),
        args=args,
        train_dataset=tiny.rows(SECOND).remove_columns("label"),
        processing_class=language.tokenizer(),
        incremental=IncrementalConfig(hub_rows="none", generated_rows=10),
    ).train()
    files = hub.repos["ann/writer"].files("task-1")
    assert set(files) == CHECKPOINT - {"incremental/statistics.safetensors"} | {"generation_config.json"}
    assert (tmp_path / "run" / ROWS).exists() and not rows_were_sent(hub)
    assert not [name for name, content in files.items() if str(tmp_path).encode() in content]
    assert "| What the base model knew |" in files["README.md"].decode()


@pytest.mark.parametrize("ref", ["refs/heads/trial", "refs/tags/trial-task-1", "refs/pr/1"])
def test_rows_under_any_branch_tag_or_pull_request_are_pointed_out(hub, push, caplog, ref):
    assert push(*(["--create-pr"] if "/pr/" in ref else ["--branch", "trial"])).status == 0
    repo = hub.repos["ann/intents"]
    if "/heads/" in ref:
        repo.commit({ROWS: None}, "trial")
        repo.tags.clear()
    elif "/tags/" in ref:
        del repo.branches["trial"]
    assert push("--hub-rows", "none").status == 0
    assert f"still do, under {ref}," in caplog.text


def test_a_history_without_rows_gives_no_warning(hub, push, caplog):
    assert [push("--hub-rows", "none", *flags).status for flags in ([], ["--branch", "trial"])] == [0, 0]
    assert "replay rows" not in caplog.text
