from types import SimpleNamespace

import pytest
from transformers import AutoModel

from hf_incremental.cli import main
from tests import tiny


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        captured = capsys.readouterr()
        return SimpleNamespace(status=status, out=captured.out, err=captured.err)

    return run


@pytest.fixture
def write(tmp_path):
    def save(name, rows):
        table, path = rows.to_pandas(), tmp_path / name
        if path.suffix == ".jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False)
        return path

    return save


@pytest.fixture
def encoder(tmp_path):
    AutoModel.from_config(tiny.config()).save_pretrained(tmp_path / "encoder")
    tiny.tokenizer().save_pretrained(tmp_path / "encoder")
    return tmp_path / "encoder"
