import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from transformers import AutoModel

from tests import tiny

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "papers" / "adaptive_lwf.py"


def blobs(rows):
    chance = np.random.default_rng(0)
    labels = np.arange(rows) % 4
    return pd.DataFrame(4 * np.eye(4)[labels] + chance.normal(size=(rows, 4)), columns=[*"abcd"]).assign(label=labels)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def script(table, *flags):
        (tmp_path / "tabular").mkdir(exist_ok=True)
        table.to_csv(tmp_path / "tabular" / "vowel.csv", index=False)
        arguments = [SCRIPT, tmp_path, "--width", 8, "--splits", 2, "--output", tmp_path, "--datasets", *flags]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in arguments])
        monkeypatch.syspath_prepend(SCRIPT.parent)
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return pd.read_csv(tmp_path / "runs.csv"), capsys.readouterr().out

    return script


def test_the_script_prints_its_table_and_draws_its_figure(run, tmp_path):
    (tmp_path / "banking77").mkdir()
    for seed, split in enumerate(("train", "test")):
        rows = tiny.rows(tiny.FIRST + tiny.THIRD, 15, seed).rename_column("label", "category")
        rows.to_pandas().to_csv(tmp_path / "banking77" / f"{split}.csv", index=False)
    AutoModel.from_config(tiny.config()).save_pretrained(tmp_path / "encoder")
    tiny.tokenizer().save_pretrained(tmp_path / "encoder")
    runs, printed = run(blobs(150), "Vowel", "Banking77", "--model", tmp_path / "encoder")
    assert (runs[runs["method"].isin(["Joint", "Exact update"])]["both"] > 75).all()
    first = runs[runs["method"] == "Layer 0"].groupby("factor")["new"].mean()
    assert first[0.01] > first[100]
    lwf = runs[(runs["data"] == "Vowel") & (runs["method"] == "LwF")]
    assert f"| {lwf['old'].mean():.1f} / {lwf['new'].mean():.1f} / {lwf['both'].mean():.1f} |" in printed
    with Image.open(tmp_path / "ssfn-sensitivity.png") as figure:
        assert len(figure.getcolors(2**24)) > 10


def test_test_rows_do_not_sway_the_settings(run):
    table = blobs(150)
    first = run(table, "Vowel")[0]
    table.loc[80:, "label"] = (table.loc[80:, "label"] + 1) % 4
    second = run(table, "Vowel")[0]
    assert first[["ridge", "chosen_factor"]].equals(second[["ridge", "chosen_factor"]])
    assert first["both"].mean() > second["both"].mean() + 20
