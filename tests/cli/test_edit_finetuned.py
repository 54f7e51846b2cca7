import torch

from hf_incremental.checkpoint.locate import find_state
from tests import tiny
from tests.tiny import FIRST, SECOND


def test_forget_retires_a_label_and_deletes_its_rows(command, make_trainer, first_task, tmp_path):
    done = command("forget", "--model", first_task, "--label", "boat", "--output", tmp_path / "out")
    model, rows = tiny.load(tmp_path / "out"), tiny.rows(FIRST, 3)
    assert "Stored rows are deleted" in done.out
    assert set(find_state(model).replay["label"]) == {"apple", "cloud"}
    torch.testing.assert_close(tiny.logits(model, rows), tiny.logits(tiny.load(first_task), rows)[:, [0, 2]])
    make_trainer(model, tiny.rows(SECOND), {"protect": "shutoff"}).train()
    assert tiny.accuracy(model, ["apple", "cloud", *SECOND]) > 0.9
    assert "boat" not in model.config.label2id


def test_rename_carries_the_rows_along(command, make_trainer, first_task, tmp_path):
    command("rename", "--model", first_task, "--label", "boat", "--to", "ship", "--output", tmp_path / "out")
    trainer = make_trainer(tiny.load(tmp_path / "out"), tiny.rows(SECOND))
    trainer.train()
    assert trainer.history[0]["labels_added"] == ["apple", "ship", "cloud"]
    assert find_state(trainer.model).replay["label"][:].count("ship") == 10


def test_what_a_fine_tuned_checkpoint_cannot_do(command, write, first_task, tmp_path):
    cases = {
        ("forget", "--data", write("rows.csv", tiny.rows(FIRST))): "only from trained SSFN heads",
        ("forget", "--label", "bote"): "has not learned a label 'bote'",
        ("forget", "--label", "boat", "cloud"): "at least two labels",
        ("rename", "--label", "boat", "--to", "cloud"): "in use",
        ("merge", "--model", first_task): "only on trained SSFN heads",
    }
    for flags, message in cases.items():
        done = command(*flags, "--model", first_task, "--output", tmp_path / "out")
        assert (done.status, message in done.err, (tmp_path / "out").exists()) == (2, True, False), done.err
