"""One person pushes, and another goes on with only the id."""

import pytest
from transformers import AutoModel, pipeline

from hf_incremental import CheckpointError, attach_ssfn_head, rename_label
from hf_incremental.checkpoint.locate import find_state
from hf_incremental.checkpoint.sources import read_manifest
from tests import tiny
from tests.hub.server import CUT
from tests.tiny import FIRST, SECOND, THIRD


def test_a_fine_tuned_model_continues_as_it_would_locally(hub, pushed, learn, folder):
    hub.log_in("bob")
    there, here = learn("ann/intents"), learn(folder)
    assert tiny.same_weights(tiny.weights(there.model), tiny.weights(here.model))
    assert there.history == here.history
    assert find_state(there.model).replay.to_list() == find_state(here.model).replay.to_list()


def test_an_ssfn_model_continues_as_it_would_locally(hub, make_trainer, learn, encoder, tmp_path):
    public = {"push_to_hub": True, "hub_model_id": "intents", "hub_private_repo": False}
    trainer = make_trainer(attach_ssfn_head(AutoModel.from_pretrained(encoder), width=16), tiny.rows(FIRST), **public)
    trainer.train()
    trainer.save_model()
    hub.log_in(None)
    there, here = learn("ann/intents"), learn(tmp_path / "run")
    assert tiny.same_weights(tiny.weights(there.model), tiny.weights(here.model))
    assert len(there.history) == 2


def test_the_command_continues_and_pushes(hub, pushed, command, write, tmp_path, push):
    rows, output = write("second.csv", tiny.rows(SECOND, 8)), tmp_path / "second"
    assert command("learn", "--model", "ann/intents@task-1", "--train", rows, "--output", output).status == 0
    assert "as task-2, with its replay rows" in push(model=output).out
    assert read_manifest("ann/intents")["labels"] == FIRST + SECOND


def test_learn_pushes(hub, pushed, command, write, tmp_path):
    hub.log_in("bob")
    flags = ["--model", "ann/intents", "--train", write("second.csv", tiny.rows(SECOND, 8)), "--push-to-hub"]
    refused = command("learn", *flags, "--output", tmp_path / "refused", "--hub-model-id", "ann/intents")
    assert "may not write" in refused.err and not (tmp_path / "refused").exists()
    assert command("learn", *flags, "--output", tmp_path / "second", "--hub-model-id", "bob/intents").status == 0
    assert read_manifest("bob/intents@task-2") == read_manifest(str(tmp_path / "second"))
    assert command("learn", *flags, "--output", tmp_path / "unnamed").status == 0
    assert sorted(hub.repos) == ["ann/intents", "bob/intents", "bob/unnamed"]


def test_each_task_is_one_commit_with_a_tag(hub, pushed, learn):
    trainer = learn("ann/intents")
    commit = trainer.push_to_hub()
    assert list(pushed.commits)[1:] == [pushed.tags["task-1"], pushed.tags["task-2"]]
    assert commit.oid == pushed.tags["task-2"]
    hub.log_in("bob")
    assert [len(find_state(tiny.load("ann/intents", revision=f"task-{n}")).tasks) for n in (2, 1)] == [2, 1]


def test_the_state_is_that_of_the_loaded_commit_after_the_branch_has_moved(hub, pushed, learn, folder):
    model = tiny.load("ann/intents")
    learn(folder).push_to_hub()
    assert find_state(model).labels == FIRST


@pytest.mark.parametrize("revision", ["task-1", "trial", "refs/pr/1", "an untagged commit", "main"])
def test_a_revision_in_a_cache_of_its_own_gets_its_state(hub, pushed, learn, tmp_path, revision):
    learn("ann/intents", THIRD).push_to_hub(revision="trial")
    learn("ann/intents", SECOND[:1]).push_to_hub(create_pr=True)
    trainer = learn("ann/intents", SECOND)
    untagged = trainer.push_to_hub().oid
    rename_label(trainer.model, "drum", "gong")
    trainer.push_to_hub()
    hub.log_in("bob")
    model = tiny.load("ann/intents", revision=untagged if " " in revision else revision, cache_dir=tmp_path / "own")
    added = {"task-1": [], "trial": THIRD, "refs/pr/1": ["drum"], "main": ["gong", "eagle"]}.get(revision, SECOND)
    assert find_state(model).labels == FIRST + added


def test_inference_downloads_nothing_of_the_state(hub, pushed):
    hub.log_in("bob")
    hub.requests.clear()
    assert pipeline("text-classification", model="ann/intents")("boata boatb boatc")[0]["label"] == "boat"
    assert not [request for request in hub.requests if "incremental" in request]


def test_the_cache_serves_offline_and_a_state_that_it_lacks_is_an_error(hub, pushed, monkeypatch):
    find_state(tiny.load("ann/intents"))
    hub.log_in("bob")
    tiny.load("ann/intents")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"manifest\.json cannot be read"):
        find_state(tiny.load("ann/intents"))
    hub.log_in("ann")
    assert find_state(tiny.load("ann/intents")).labels == FIRST


@pytest.mark.parametrize("fault", [401, 403, 404, 429, 500, 503, CUT])
@pytest.mark.parametrize("request_", ["manifest.json", "GET .*replay.parquet"])
def test_a_state_that_cannot_be_fetched_is_never_no_state(hub, pushed, fault, request_):
    model = tiny.load("ann/intents")
    hub.faults[request_] = fault
    with pytest.raises(CheckpointError, match=r"incremental/(manifest.json|replay.parquet) cannot be read"):
        find_state(model)


def test_a_checkpoint_without_rows_is_continued(hub, push, learn, caplog):
    assert push("--hub-rows", "none", "--public").status == 0
    hub.log_in("bob")
    trainer = learn("ann/intents", hub_model_id="bob/intents")
    assert "without its replay rows" in caplog.text
    assert tiny.accuracy(trainer.model, FIRST) > 0.9
    assert set(find_state(trainer.model).replay["label"]) == set(SECOND)


def test_one_state_with_and_without_rows_is_told_apart(hub, pushed, push):
    with_rows = tiny.load("ann/intents")
    assert push("--hub-rows", "none").status == 0
    without = tiny.load("ann/intents")
    assert find_state(with_rows).replay and find_state(without).replay is None


def test_a_branch_has_tags_of_its_own(hub, pushed, learn):
    learn("ann/intents", THIRD).push_to_hub(revision="trial", blocking=False).result()
    assert (pushed.tags["task-1"], pushed.tags["trial-task-2"]) == (pushed.branches["main"], pushed.branches["trial"])
    assert "task-2" not in pushed.tags


@pytest.mark.parametrize("rows", ["public", "none"])
def test_a_minimal_server_is_enough(hub, push, command, write, tmp_path, caplog, rows):
    hub.minimal = True
    assert "does not say whether" in push().err
    assert [push("--hub-rows", rows).status for _ in range(2)] == [0, 0]
    assert "cannot move tags" in caplog.text
    flags = ["--train", write("second.csv", tiny.rows(SECOND, 8)), "--output", tmp_path / "second", "--hub-rows", rows]
    done = command("learn", "--model", "ann/intents", *flags, "--push-to-hub", "--hub-model-id", "ann/intents")
    assert done.status == 0, done.err
    hub.log_in("bob")
    assert [find_state(tiny.load("ann/intents", revision=f"task-{n}")).labels for n in (1, 2)] == [
        FIRST,
        FIRST + SECOND,
    ]
