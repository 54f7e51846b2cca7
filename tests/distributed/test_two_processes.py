"""Two real processes on the CPU give what one does."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from filelock import FileLock

from hf_incremental.checkpoint.adapters import is_adapter, load_adapter
from hf_incremental.checkpoint.layout import ADAPTER_CONFIG, read_config, read_json
from hf_incremental.checkpoint.locate import attach, find_state
from tests import tiny
from tests.distributed import job, sharded
from tests.distributed.scenarios import NO_DROPOUT, SCENARIOS, Place, assert_same, outcome

pytestmark = pytest.mark.slow
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_nameindex()[0][1])
on_shards = pytest.mark.skipif(not sharded.CAN_RUN, reason="These releases cannot load a model as shards")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launch(folder, first_task):
    tiny.load(first_task, **NO_DROPOUT).config.save_pretrained(shutil.copytree(first_task, folder / "start"))
    tiny.rows(tiny.SECOND, 6).to_csv(folder / "rows.csv")
    meeting = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, "-m", job.__name__, folder, folder / "start"]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=log, stderr=log)
        try:
            (folder / "status").write_text(str(process.wait(900)))
        finally:
            # The launcher then ends its own processes.
            process.terminate()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, request):
    """What the launch wrote. pytest's workers share one."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two_processes"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            sharded.write_models(folder / "models", request.getfixturevalue("chat_model"))
            launch(folder, request.getfixturevalue("first_task"))
    assert (folder / "rank1.pt").exists(), (folder / "log").read_text()[-6000:]
    return folder


@pytest.fixture(scope="session")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes_match_one_and_each_other(ranks, tmp_path, name):
    alone = SCENARIOS[name](Place(tmp_path))
    for key in [name, f"sharded {name}"] if name in job.SHARDED else [name]:
        assert_same(ranks[0][key], alone, path=key)
        assert_same(ranks[1][key], ranks[0][key], tolerance=0, path=key)
        assert {task["world_size"] for task in ranks[0][key].get("tasks", ())} <= {2}


@pytest.mark.parametrize("saved", ["classifier0", "classifier1"], ids=["DDP", "FSDP2"])
def test_a_task_learned_on_two_continues_on_one(folder, make_trainer, saved):
    model = tiny.load(folder / "node0" / saved / "saved")
    trainer = make_trainer(model, tiny.rows(tiny.THIRD))
    trainer.train()
    assert model.config.architectures == ["BertForSequenceClassification"]
    assert [task["world_size"] for task in trainer.history] == [2, 2, 1]
    assert tiny.accuracy(model, tiny.FIRST + tiny.SECOND + tiny.THIRD) > 0.9


@on_shards
@pytest.mark.parametrize("name", sharded.SCENARIOS)
def test_a_model_that_stays_sharded_learns_and_saves_what_a_whole_one_does(folder, ranks, tmp_path, name):
    assert_same(ranks[0][name], sharded.SCENARIOS[name](Place(tmp_path), folder / "models"))
    assert_same(ranks[1][name], ranks[0][name], tolerance=0)
    saved, loaded = folder / "shared" / name / "saved", []
    for one in (saved, tmp_path / "saved"):
        if is_adapter(one):
            model = load_adapter(
                one, base_model=read_json(one / ADAPTER_CONFIG)["base_model_name_or_path"], dtype=torch.float32
            )
        else:
            model = getattr(transformers, read_config(one)["architectures"][0]).from_pretrained(one)
        assert len(find_state(model).tasks) == len(ranks[0][name]["tasks"])
        loaded.append((model.state_dict(), sorted(path.name for path in one.rglob("*"))))
    assert_same(loaded[0][0], ranks[0][name]["weights"], tolerance=0)
    assert loaded[0][1] == loaded[1][1]


@on_shards
def test_neither_process_ever_holds_all_the_weights(ranks):
    if ranks[0]["memory"] is None:
        pytest.skip("The heap is read through glibc.")
    assert ranks[0]["memory"]["stock saving"] > 1
    for peaks in (found["memory"] for found in ranks):
        assert 0.5 <= peaks["loading"] < 0.7 and peaks["saving"] < 0.2
        assert peaks["all of a task with LoRA"] < 1
        # Beside its shards: half of the gradients, and half of the copy that undoes the task.
        assert 1 <= peaks["a task in full"] < 1.5


@on_shards
def test_a_failure_leaves_the_shards_as_they_were_and_fit_to_go_on(folder, ranks):
    for found in ranks:
        for message, (error, is_unchanged) in found["failures"].items():
            assert message in error and is_unchanged
    assert find_state(transformers.AutoModelForCausalLM.from_pretrained(folder / "shared/failures/saved")).tasks


def test_a_task_learned_on_one_continues_on_two(folder, ranks, tmp_path):
    assert_same(ranks[0]["continued"], job.continued(Place(tmp_path), folder / "start"))
    assert [task["world_size"] for task in ranks[0]["continued"]["tasks"]] == [1, 2]


def test_the_command_gives_the_same_checkpoint_and_speaks_once(folder, ranks):
    assert job.command(folder / "command", folder / "start", 8)[0] == 0
    found = []
    for name in ("command0", "command"):
        attach(model := tiny.load(folder / name), find_state(model))
        found.append(outcome(model))
    assert_same(*found)
    assert found[0]["tasks"][-1]["world_size"] == 2
    assert "Task 2 learned from 12 rows" in ranks[0]["command"][1]
    assert ranks[1]["command"] == (0, "", "")


def test_only_the_main_process_writes(folder):
    assert (folder / "node0/classifier0/saved/incremental/manifest.json").exists()
    assert not (folder / "command1").exists()
    assert not [path for path in (folder / "node1").rglob("*") if path.is_file()]


def test_processes_agree_without_a_seed_and_with_dropout(ranks):
    for name in ("unseeded", "unlabeled"):
        assert_same(ranks[1][name], ranks[0][name], tolerance=0)
    assert ranks[0]["unseeded"]["labels"] == tiny.FIRST


@pytest.mark.parametrize(
    ("name", "message"), [("other rows", "different rows"), ("broken pass", "out of order"), ("NaN", "NaN")]
)
def test_a_failure_on_one_process_undoes_the_task_on_both(ranks, name, message):
    for error, is_unchanged in (found[name] for found in ranks):
        assert message in error
        assert is_unchanged


def test_an_error_in_one_processs_step_ends_the_job(folder):
    assert (folder / "status").read_text() != "0"
    assert "[rank1]: RuntimeError: out of order" in (folder / "log").read_text()
