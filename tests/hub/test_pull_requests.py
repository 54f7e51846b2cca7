"""A push that is proposed, and changes no branch."""

import pytest

from hf_incremental import CheckpointError, IncrementalError
from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.hub.push import push
from hf_incremental.hub.repository import Repository
from hf_incremental.hub.upload import ROWS, Upload
from tests.tiny import FIRST, SECOND, THIRD


def propose(folder, with_rows=True):
    upload = Upload(folder, "private" if with_rows else "none")
    return push(upload, Repository("ann/intents", private_rows=with_rows, create_pr=True))


def test_a_reader_proposes_a_task_and_no_branch_or_tag_moves(hub, pushed, learn, tmp_path):
    hub.log_in("bob")
    learn("ann/intents").save_model()
    before = dict(pushed.branches), dict(pushed.tags)
    commit = propose(tmp_path / "run")
    assert (pushed.branches, pushed.tags) == before
    assert commit.pr_revision == "refs/pr/1" and not pushed.descriptions[commit.oid]
    assert read_manifest("ann/intents@refs/pr/1")["labels"] == FIRST + SECOND
    assert b"is tagged" not in pushed.files("refs/pr/1")["README.md"]


def test_a_pull_request_that_conflicts_says_what_merging_would_drop(hub, pushed, learn, tmp_path, caplog):
    late = learn("ann/intents", THIRD)
    learn("ann/intents", SECOND).push_to_hub()
    late.save_model()
    commit = propose(tmp_path / "run")
    assert "Merging replaces" in pushed.descriptions[commit.oid] and "Merging replaces" in caplog.text
    assert read_manifest("ann/intents")["labels"] == FIRST + SECOND
    assert read_manifest("ann/intents@refs/pr/1")["labels"] == FIRST + THIRD


def test_a_pull_request_takes_no_rows_to_a_public_repository(hub, folder):
    repo = hub.create("ann/intents", private=False)
    hub.log_in("bob")
    with pytest.raises(CheckpointError, match="is public"):
        propose(folder)
    assert not hub.blobs and not repo.pulls
    assert ROWS not in repo.files(propose(folder, with_rows=False).pr_revision)


def test_the_trainer_proposes_to_the_repository_that_it_is_given(hub, pushed, learn):
    trainer, before = learn("ann/intents", hub_model_id="ann/other"), dict(pushed.branches)
    assert trainer.push_to_hub(create_pr=True, repo_id="ann/intents").pr_revision == "refs/pr/1"
    assert pushed.branches == before and "ann/other" not in hub.repos
    with pytest.raises(IncrementalError, match="create_pull_request"):
        trainer.push_to_hub(create_pull_request=True)
    assert "ann/other" not in hub.repos


def test_the_command_opens_one_unless_there_is_nothing_to_propose(hub, push):
    assert f"as refs/pr/1, with its replay rows, which are raw data.\n{hub.url}/ann/intents/discussions/1" in (
        push("--create-pr").out
    )
    repo = hub.repos["ann/intents"]
    repo.branches["main"] = repo.pulls["refs/pr/1"]
    assert "no pull request was opened" in push("--create-pr").out
    assert push("--create-pr", "--branch", "missing").status == 2
    assert (list(repo.branches), list(repo.pulls)) == (["main"], ["refs/pr/1"])
