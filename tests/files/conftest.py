import socket
import tempfile

import pytest

from hf_incremental.files import ReadOptions, read_examples


@pytest.fixture(autouse=True)
def work_offline_in_tmp_path(tmp_path, monkeypatch):
    """Any network request fails the test, and temporary files go where a test can look for them."""
    attempts = []

    def refuse(*args, **_):
        attempts.append(args)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)
    yield
    assert not attempts


@pytest.fixture
def write(tmp_path):
    def write(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def read(write):
    """Write a file and read it. Flags go to ReadOptions, and the other keywords to read_examples."""

    def read(content, name="rows.csv", **keywords):
        flags = {key: keywords.pop(key) for key in list(keywords) if key in ReadOptions.__dataclass_fields__}
        return read_examples(write(content, name), ReadOptions(**flags), **keywords)

    return read
