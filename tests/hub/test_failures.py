"""Rights, conflicts and broken connections."""

import pytest
from transformers import TrainerCallback

from hf_incremental import CheckpointError, IncrementalError, rename_label
from hf_incremental.checkpoint.locate import read_manifest
from tests import tiny
from tests.hub.server import CUT, CUT_AFTER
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
    with pytest.raises(CheckpointError, match=r"someone else pushed.*412.*is safe in"):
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
    learn("ann/intents").push_to_hub()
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


def test_a_push_has_succeeded_even_if_the_history_cannot_be_listed(hub, push, learn):
    assert push("--hub-rows", "none").status == 0
    hub.faults["GET .*/commits/"] = CUT
    learn("ann/intents").push_to_hub(hub_rows="none")
    assert any("/commits/" in request for request in hub.requests) and "task-2" in hub.repos["ann/intents"].tags
