"""The shut-off paper's experiments, on a narrow network."""

import gc
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

FOLDER = Path(__file__).parents[2] / "benchmarks" / "papers"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def script(name, *flags):
        path = FOLDER / f"easy_incremental_{name}.py"
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in (path, "--output", tmp_path, *flags)])
        monkeypatch.syspath_prepend(FOLDER)
        runpy.run_path(str(path), run_name="__main__")
        figures = list(tmp_path.glob(f"shutoff-{name}*.png"))
        assert figures
        for file in figures:
            with Image.open(file) as figure:
                assert len(figure.getcolors(2**24)) > 10
        return capsys.readouterr().out

    yield script
    gc.unfreeze()


def test_border_points_keep_what_no_method_loses(run, tmp_path):
    methods = ["No method", "FS", "FDR 10%", "FS + BC k=10 by class"]
    flags = ["--width", 48, "--optimizer", "sgd", "--seeds", 1, "--layouts", "rings", "--methods", *methods]
    printed = run("table", *flags)
    runs = pd.read_csv(tmp_path / "runs.csv")
    last = runs[runs["batch"] == 6].set_index("method")
    assert runs["fitted"].all()
    assert (runs[runs["batch"] == 1]["accuracy"] == 100).all()
    assert last["kept"].to_dict() == dict(zip(methods, [0, 0, 90, 360], strict=True))
    assert last["accuracy"]["No method"] < 97 < 99.5 <= last["accuracy"]["FS + BC k=10 by class"]
    assert f"| FS | {last['accuracy']['FS']:.2f} |" in printed


def test_border_points_accumulate(run):
    lines = run("borders", "--width", 32, "--max-steps", 3).splitlines()
    assert [int(line.split()[-3]) for line in lines] == [10, 20, 30, 40, 50, 60]


def test_a_batch_that_hard_shut_off_cannot_fit_is_regularised(run):
    lines = run("regression", "--width", 8, "--seeds", 1, "--max-steps", 1).splitlines()[2:]
    cells = [line.split(" | ") for line in lines]
    assert [(row[3], row[4]) for row in cells] == [("0 of 5", "0"), ("0 of 5", "0"), ("0 of 5", "5")] * 2
