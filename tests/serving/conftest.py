"""An export takes seconds, so each is made once. Tests must not change these folders."""

import csv
import io
from functools import cache
from pathlib import Path

import pytest

from hf_incremental.cli import main
from tests import tiny
from tests.cli.conftest import command, write  # noqa: F401

STORED = Path(__file__).parents[1] / "checkpoint" / "format_1"
TEXTS = tiny.rows(tiny.FIRST, 20, seed=5)["text"][:]


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def table(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))


@pytest.fixture(scope="session")
def valid(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "valid.csv"
    tiny.rows(tiny.FIRST, 66, seed=7).to_pandas().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory, valid):
    @cache
    def made(name):
        folder, base = tmp_path_factory.mktemp("calibrated"), ["--base-model", STORED / "base"] * (name == "lora")
        run("calibrate", "--model", STORED / name, "--data", valid, "--output", folder, *base)
        return folder

    return made


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    pytest.importorskip("torch", minversion="2.13")

    @cache
    def made(model, *flags):
        folder = tmp_path_factory.mktemp("exported")
        run("export", "--model", model, "--output", folder, *flags)
        return folder

    return made
