"""No update and no deletion is lost, whoever else uses the folder and whatever its file system lacks."""

import errno
import fcntl
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import BertForSequenceClassification

from hf_incremental import CheckpointError, retire_label
from hf_incremental.checkpoint import publish
from hf_incremental.checkpoint.locate import find_state
from hf_incremental.checkpoint.manifest import sealed
from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.trainer.task import Task
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD


@pytest.fixture
def folder(first_task, tmp_path):
    return shutil.copytree(first_task, tmp_path / "model")


@pytest.fixture
def learn(command, write):
    def run(model, output, topics=SECOND, *flags):
        rows = write(f"{topics[0]}.csv", tiny.rows(topics, 8))
        return command("learn", "--model", model, "--train", rows, "--output", output, "--bf16", "false", *flags)

    return run


def stored_labels(folder):
    return set(find_state(tiny.load(folder)).replay["label"])


@pytest.mark.parametrize("other", ["learn", "forget"])
def test_a_writer_that_was_overtaken_keeps_its_result_elsewhere(learn, make_trainer, folder, monkeypatch, other):
    rival, finish = make_trainer(tiny.load(folder), tiny.rows(THIRD)), Task.finish
    rival.train() if other == "learn" else retire_label(rival.model, "boat")
    monkeypatch.setattr(Task, "finish", lambda task: rival.save_model(folder) or finish(task))
    done = learn(folder, folder)
    assert done.status == 2 and stored_labels(folder) == set(rival.model.config.label2id)
    assert stored_labels(Path(re.search(r"kept in (\S+)\. ", done.err)[1])) == {*FIRST, *SECOND}


@pytest.mark.parametrize("edit", [("forget", "--label", "boat"), ("rename", "--label", "boat", "--to", "ship")])
def test_a_stale_model_does_not_undo_an_edit(command, learn, make_trainer, first_task, folder, edit):
    command(*edit, "--model", folder, "--output", folder)
    done, stale = learn(first_task, folder), make_trainer(tiny.load(first_task), None)
    assert (done.status, "--overwrite" in done.err) == (2, True)
    with pytest.raises(CheckpointError, match="would be lost"):
        stale.save_model(folder)
    assert "boat" not in stored_labels(folder)
    stale.save_model(folder, overwrite=True)
    assert "boat" in stored_labels(folder)


@pytest.mark.parametrize("flock", [True, False])
def test_concurrent_writers_lose_nothing(make_trainer, folder, monkeypatch, flock):
    """Each of three writers learns a label from the same start, and starts again whenever it is refused."""
    if not flock:
        monkeypatch.setattr(fcntl, "flock", lambda *_: fail(errno.ENOLCK))

    def saves(trainer):
        try:
            trainer.save_model(folder)
        except CheckpointError as error:
            assert "is kept in" in str(error)
            return False
        return True

    waiting = [*SECOND, *THIRD]
    while waiting:
        trainers = [make_trainer(tiny.load(folder), tiny.rows([topic], 4), max_steps=1) for topic in waiting]
        for trainer in trainers:
            trainer.train()
        with ThreadPoolExecutor(len(trainers)) as pool:
            saved = list(pool.map(saves, trainers))
        assert sum(saved) == 1
        del waiting[saved.index(True)]
    assert stored_labels(folder) == set(tiny.WORDS)


def fail(number):
    raise OSError(number, os.strerror(number))


def test_folders_need_no_fsync(learn, folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and fail(errno.EINVAL))
    assert learn(folder, folder).status == 0 and "drum" in stored_labels(folder)


def test_a_save_keeps_the_modes(learn, folder):
    (folder / "incremental" / "ledger.parquet").unlink()
    manifest = read_manifest(str(folder))
    del manifest["checksums"]["ledger.parquet"]
    (folder / "incremental" / "manifest.json").write_bytes(sealed(manifest))
    for path in [*folder.glob("incremental/*"), folder / "config.json"]:
        path.chmod(0o600)
    (folder / "model.safetensors").chmod(0o640)
    assert learn(folder, folder).status == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in [*folder.glob("incremental/*"), folder / "config.json"]} == {
        0o600
    }
    assert stat.S_IMODE((folder / "model.safetensors").stat().st_mode) == 0o640


@pytest.mark.parametrize("reader", ["predict", "evaluate", "rename"])
def test_a_reader_survives_a_save(command, write, make_trainer, folder, monkeypatch, reader):
    (writer := make_trainer(tiny.load(folder), tiny.rows(SECOND))).train()
    load, saves = BertForSequenceClassification.from_pretrained.__func__, iter([True])

    def save_then_load(*args, **kwargs):
        """The configuration has been read by now, and the weights have not."""
        if next(saves, False):
            writer.save_model(folder)
        return load(*args, **kwargs)

    monkeypatch.setattr(BertForSequenceClassification, "from_pretrained", classmethod(save_then_load))
    flags = (
        ["--label", "drum", "--to", "bell", "--output", folder]
        if reader == "rename"
        else ["--data", write("in.csv", tiny.rows(SECOND, 2))]
    )
    done = command(reader, "--model", folder, *flags)
    assert (done.status, "drum" in done.out) == (0, True), done.err


def test_a_full_disk_gives_a_message(learn, folder, monkeypatch):
    monkeypatch.setattr("hf_incremental.files.storage._write", lambda *_: fail(errno.ENOSPC))
    done = learn(folder, folder)
    assert (done.status, "a disk is full" in done.err) == (2, True)


def test_termination_leaves_no_rows_behind(tmp_path):
    # By its path, which spares the import of the package's libraries.
    source = Path(publish.__file__).parents[1] / "files" / "scratch.py"
    script = f"import os, runpy; found = runpy.run_path({str(source)!r}); (found['scratch_folder']() / 'rows').touch()"
    script += "; os.kill(os.getpid(), 15)"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}, check=False)
    assert (done.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [])


def test_a_terminated_save_leaves_no_copy_of_the_rows(learn, folder, monkeypatch):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    monkeypatch.setattr(publish, "_commit", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert learn(folder, folder).status == 128 + signal.SIGTERM
    assert len(list(folder.rglob("replay.parquet"))) == 1


def test_a_model_that_was_trained_elsewhere_keeps_its_rows_and_history(learn, folder, caplog):
    model = tiny.load(folder)
    with torch.no_grad():
        order = torch.randperm(model.classifier.in_features)
        for values in (*model.bert.pooler.dense.parameters(), model.classifier.weight.T):
            values.copy_(values[order])
    model.save_pretrained(folder)
    for flags in ([], ["--incremental-state", "none"]):
        done = learn(folder, folder, SECOND, *flags)
        assert (done.status, "--rebuild-state" in done.err) == (2, True)
    assert learn(folder, folder, SECOND, "--rebuild-state").status == 0
    state = find_state(model := tiny.load(folder))
    assert (len(state.tasks), state.edits[0]["kind"], state.statistics["counts"].tolist()) == (
        2,
        "rebuild",
        pytest.approx([30, 30, 30, 8, 8]),
    )
    assert stored_labels(folder) == {*FIRST, *SECOND} and "pseudo-rehearsal" not in caplog.text
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9
