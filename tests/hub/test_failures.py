"""Rights, conflicts and broken connections."""

import pytest
from transformers import TrainerCallback

from hf_incremental import CheckpointError, IncrementalError, rename_label
from hf_incremental.checkpoint.sources import read_manifest
from tests import tiny
from tests.hub.server import CUT, CUT_AFTER, Refusal
from tests.tiny import FIRST, SECOND, THIRD


class NoSteps(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        pytest.fail("Training began")


@pytest.mark.parametrize(("user", "message"), [(None, "hf auth login"), ("bob", "may not write")])
@pytest.mark.parametrize("name", ["ann/intents", "ann/new"])
def test_missing_rights_are_found_before_training(hub, pushed, make_trainer, folder, user, message, name):
    hub.log_in(user)
    with pytest.raises(CheckpointError, match=message):
        make_trainer(tiny.load(folder), tiny.rows(SECOND), push_to_hub=True, hub_model_id=name)


def test_the_later_of_two_pushes_is_refused_and_both_survive(hub, pushed, learn, tmp_path):
    first, second = learn("ann/intents", SECOND), learn("ann/intents", THIRD)
    first.push_to_hub()
    with pytest.raises(CheckpointError, match="someone else has pushed"):
        second.push_to_hub()
    assert read_manifest("ann/intents")["labels"] == FIRST + SECOND
    assert read_manifest(str(tmp_path / "run"))["labels"] == FIRST + THIRD
    with pytest.raises(CheckpointError, match="someone else has pushed"):
        second.args.push_to_hub = True
        second.add_callback(NoSteps)
        second.train()
    second.push_to_hub(overwrite=True)
    assert read_manifest("ann/intents@task-2")["labels"] == FIRST + THIRD


def test_a_push_during_the_upload_is_not_replaced(hub, pushed, learn):
    trainer = learn("ann/intents")
    hub.faults["POST .*/commit/"] = lambda: pushed.commit({"notes.txt": b"mine"})
    with pytest.raises(CheckpointError, match=r"412.*someone else pushed.*is safe in"):
        trainer.push_to_hub()
    hub.faults.clear()
    trainer.push_to_hub()
    assert pushed.files("task-2")["notes.txt"] == b"mine"


def test_an_edit_that_adds_no_task_is_not_undone_either(hub, pushed, learn, make_trainer, push):
    late = learn("ann/intents")
    model = tiny.load("ann/intents")
    rename_label(model, "apple", "pear")
    make_trainer(model, None, hub_model_id="ann/intents").push_to_hub()
    assert read_manifest("ann/intents@task-1")["labels"][0] == "pear"
    assert push().status == 2
    # A folder of its own, or the edit that was saved in the shared one would stop it first.
    late.args.output_dir += "-late"
    with pytest.raises(CheckpointError, match="not continued from"):
        late.push_to_hub()


def test_weights_that_another_tool_pushed_over_the_state_are_not_replaced(hub, pushed, learn, stock_model):
    trainer = learn("ann/intents")
    pushed.commit({"model.safetensors": (stock_model / "model.safetensors").read_bytes()})
    with pytest.raises(CheckpointError, match="not continued from"):
        trainer.push_to_hub()


def test_a_stock_models_repository_takes_only_its_own_continuation(hub, learn, push, stock_model):
    repo = hub.create("ann/intents", private=True)
    files = {path.name: path.read_bytes() for path in stock_model.iterdir() if path.is_file()}
    repo.commit(files | {"pytorch_model.bin": b"old weights", "LICENSE": b"mine"})
    assert "not continued from" in push().err
    learn("ann/intents", config={"allow_forgetting": True}).push_to_hub()
    assert "pytorch_model.bin" not in repo.files("task-1") and repo.files()["LICENSE"] == b"mine"


def test_several_local_tasks_are_pushed_at_once(hub, pushed, learn, tmp_path, push):
    learn("ann/intents").save_model(tmp_path / "two")
    learn(tmp_path / "two", THIRD).save_model(tmp_path / "three")
    assert push(model=tmp_path / "three").status == 0
    assert sorted(pushed.tags) == ["task-1", "task-3"]


@pytest.mark.parametrize("fault", [401, 403, 429, 500, 503, CUT, CUT_AFTER])
@pytest.mark.parametrize("step", ["/repos/create", "/tree/", "/objects/batch", "PUT ", "/commit/", "POST .*/tag/"])
def test_a_failed_push_leaves_all_or_nothing_and_can_be_repeated(hub, push, step, fault):
    hub.faults[step] = fault
    failed = push()
    assert failed.status == 2 and "hf_ann" not in failed.err
    before = hub.repos["ann/intents"].files() if hub.repos else {}
    hub.faults.clear()
    assert push().status == 0
    repo = hub.repos["ann/intents"]
    assert len(before) <= 1 or before == repo.files()
    assert len(repo.commits) == 2 and repo.tags == {"task-1": repo.branches["main"]}


def test_a_tag_that_failed_is_added_by_the_next_tasks_push(hub, push, learn):
    hub.faults["POST .*/tag/"] = 500
    assert "is in ann/intents, but its tag is not" in push().err
    hub.faults.clear()
    learn("ann/intents").push_to_hub()
    assert read_manifest("ann/intents@task-1")["labels"] == FIRST


def test_a_save_during_the_upload_commits_no_mixture(hub, push, learn, folder):
    trainer = learn(folder)
    hub.faults["PUT "] = lambda: trainer.save_model(folder)
    assert "saved to during the push" in push().err
    assert len(hub.repos["ann/intents"].commits) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "incremental/importance.safetensors", "tokenizer.json"])
def test_a_damaged_checkpoint_is_not_pushed(hub, push, folder, name):
    (folder / name).unlink() if name == "tokenizer.json" else (folder / name).write_bytes(b"cut")
    assert name in push().err
    assert not hub.repos


def test_a_model_without_a_state_is_not_pushed(hub, push, make_trainer, stock_model):
    assert push(model=stock_model).status == push(model="ann/elsewhere").status == 2
    with pytest.raises(IncrementalError, match="learned no task"):
        make_trainer(tiny.load(stock_model), None).push_to_hub()
    assert not hub.repos


def test_a_push_has_succeeded_even_if_the_history_cannot_be_listed(hub, push, learn, caplog):
    assert push("--hub-rows", "none").status == 0
    hub.faults["GET .*/commits/"] = CUT
    learn("ann/intents").push_to_hub(hub_rows="none")
    assert "could not be searched for replay rows" in caplog.text and "task-2" in hub.repos["ann/intents"].tags


def test_the_owners_other_files_stay(hub, pushed, learn, caplog):
    names = ["model_int8.safetensors", "model.fp16.safetensors", "pytorch_model_v1.bin", "onnx/model.onnx"]
    own = dict.fromkeys([*names, "model_notes.index.json", "incremental/notes.md"], b"mine")
    shards = dict.fromkeys(["model-00001-of-00002.safetensors", "model.safetensors.index.json"], b"stale")
    pushed.commit(own | shards)
    learn("ann/intents").push_to_hub()
    assert own.items() <= pushed.files("task-2").items() and not shards.keys() & pushed.files("task-2").keys()
    assert "did not update: 'model_int8.safetensors'" in caplog.text


def test_a_repository_with_only_an_exported_model_is_not_empty(hub, push):
    hub.create("ann/intents", private=True).commit({"model_int8.safetensors": b"mine", "config.json": b"{}"})
    assert "not continued from" in push().err


def test_a_new_branch_is_a_way_out_of_a_conflict(hub, pushed, learn):
    late = learn("ann/intents", THIRD)
    learn("ann/intents", SECOND).push_to_hub()
    tags = dict(pushed.tags)
    commit = late.push_to_hub(revision="late")
    assert read_manifest("ann/intents")["labels"] == FIRST + SECOND
    assert read_manifest("ann/intents@late")["labels"] == FIRST + THIRD
    assert pushed.parents[commit.oid] == tags["task-1"] and pushed.tags == tags | {"late-task-2": commit.oid}


def test_a_branch_that_holds_another_model_is_refused_like_main(hub, pushed, learn):
    late = learn("ann/intents", THIRD)
    learn("ann/intents", SECOND).push_to_hub(revision="trial")
    with pytest.raises(CheckpointError, match="not continued from"):
        late.push_to_hub(revision="trial")
    assert read_manifest("ann/intents@trial")["labels"] == FIRST + SECOND


@pytest.mark.parametrize(("step", "fault"), [("PUT ", 403), ("/commit/", 500), ("/commit/", CUT_AFTER)])
def test_a_failed_push_leaves_no_empty_branch(hub, push, step, fault):
    hub.faults[step] = fault
    assert push("--branch", "trial").status == 2
    assert list(hub.repos["ann/intents"].branches) == ["main", *["trial"] * (fault == CUT_AFTER)]
    hub.faults.clear()
    assert push("--branch", "trial").status == 0


def test_checking_a_push_creates_no_branch(hub, pushed, learn):
    learn("ann/intents", push_to_hub=True, hub_revision="trial", hub_strategy="end")
    assert list(pushed.branches) == ["main"]


@pytest.mark.parametrize("step", ["/repos/create", "/preupload/", "/objects/batch", "/commit/"])
def test_a_full_account_is_not_blamed_on_the_token(hub, push, step):
    hub.faults[step] = Refusal(403, "", "Private repository storage limit reached")
    message = push().err
    assert '403, "Private repository storage limit reached"' in message and "token" not in message


@pytest.mark.parametrize("status", [400, 401, 403, 412, 429, 500])
def test_the_servers_words_are_kept(hub, push, status):
    hub.faults["/commit/"] = Refusal(status, "", "The office is closed")
    assert f'{status}, "The office is closed"' in push().err
