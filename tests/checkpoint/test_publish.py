import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from hf_incremental import CheckpointError
from hf_incremental.checkpoint.locate import find_state
from tests import tiny


@pytest.fixture
def second(make_trainer, first_task):
    trainer = make_trainer(tiny.load(first_task), tiny.rows(tiny.SECOND))
    trainer.train()
    return trainer


def tasks_in(folder):
    """Through the stock loaders, and with the state checked against the weights."""
    if not (folder / "config.json").exists():
        return 0
    assert len(AutoTokenizer.from_pretrained(folder)) == len(tiny.VOCABULARY)
    return len(find_state(tiny.load(folder)).tasks)


@pytest.mark.parametrize(("existing", "links"), [(True, True), (True, False), (False, True)])
def test_the_folder_is_whole_after_every_change_to_it(second, first_task, tmp_path, monkeypatch, existing, links):
    """A copy taken before each rename and deletion is what a kill at that moment would leave."""
    folder, moments = tmp_path / "model", []
    shutil.copytree(first_task, folder) if existing else folder.mkdir()

    def copying(operation):
        def run(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / f"moment{len(moments)}"))
            return operation(*args, **kwargs)

        return run

    def no_links(*_):
        raise OSError(errno.EPERM, "no hard links here")

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        if not links:
            patch.setattr(os, "link", no_links)
        second.save_model(folder)
    found = [tasks_in(moment) for moment in [*moments, folder]]
    assert found == sorted(found)
    assert set(found) == {int(existing), 2}
    for moment in moments[::3]:
        second.save_model(moment)
        assert tasks_in(moment) == 2
        assert not list(moment.glob(".incremental-saving-*"))


@pytest.mark.parametrize("successes", [0, 5, 12, 20, 26])
def test_a_full_disk_is_reported_and_loses_nothing(second, first_task, tmp_path, monkeypatch, successes):
    folder, calls = shutil.copytree(first_task, tmp_path / "model"), iter(range(1000))

    def fsync(_):
        if next(calls) >= successes:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CheckpointError, match="No space left"):
        second.save_model(folder)
    assert tasks_in(folder) == (1 if successes < 10 else 2)


@pytest.mark.parametrize("limit", [100, 1000, 50_000])
def test_a_write_that_the_system_cuts_short_loses_nothing(second, first_task, tmp_path, limit):
    resource, folder = pytest.importorskip("resource"), shutil.copytree(first_task, tmp_path / "model")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(CheckpointError, match="too large"):
            second.save_model(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert tasks_in(folder) == 1
    assert not list(folder.glob(".incremental-saving-*"))


def test_other_files_stay_and_a_foreign_configuration_is_safe(second, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    second.save_model(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "config.json").write_text('{"port": 80}')
    with pytest.raises(CheckpointError, match="not a model's"):
        second.save_model(tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"port": 80}'


def test_two_writers_take_turns(second, make_trainer, first_task, tmp_path):
    trainers = [second, make_trainer(tiny.load(first_task), None)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda trainer: [trainer.save_model(tmp_path / "model") for _ in range(4)], trainers))
    assert tasks_in(tmp_path / "model") in (1, 2)
