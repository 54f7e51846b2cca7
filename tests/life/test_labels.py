"""Merged, retired and renumbered labels."""

import pytest

from hf_incremental import DataError, IncrementalError, rename_label, retire_label
from hf_incremental.checkpoint.locate import attached, find_state
from tests import tiny
from tests.life.rows import assert_same_model, counts, pairs, relabelled, table
from tests.tiny import FIRST, SECOND, THIRD


@pytest.fixture(params=["ssfn", "finetune"])
def fresh(request, teach):
    return teach() if request.param == "ssfn" else tiny.classifier()


def predicted(model, rows):
    return [model.config.id2label[index] for index in tiny.logits(model, rows).argmax(1).tolist()]


def test_a_merged_label_predicts_both_and_goes_on(make_trainer, fresh, caplog):
    make_trainer(fresh, tiny.rows(FIRST + SECOND)).train()
    test = tiny.rows(FIRST + SECOND, seed=5)
    mapped = [label.replace("apple", "drum") for label in predicted(fresh, test)]
    rename_label(fresh, "apple", "drum", merge=True)
    assert sum(ours == theirs for ours, theirs in zip(predicted(fresh, test), mapped, strict=True)) >= 148
    make_trainer(fresh, table(pairs(FIRST + SECOND) + pairs(THIRD))).train()
    assert attached(fresh).tasks[-1]["rows"] == 30 and "apple → drum" in caplog.text
    assert "apple" not in fresh.config.label2id
    assert predicted(fresh, tiny.rows(["apple", "drum"], seed=5)).count("drum") >= 57


def test_merged_labels_keep_their_rows_and_sums(teach, first_task):
    model = teach(tiny.rows(FIRST))
    rename_label(model, "apple", "cloud", merge=True)
    assert_same_model(model, teach(table(relabelled(pairs(FIRST), apple="cloud"))))
    rename_label(model := tiny.load(first_task), "apple", "cloud", merge=True)
    assert counts(model) == {"boat": 30, "cloud": 60} and attached(model).replay["label"][:].count("cloud") == 20


def test_labels_that_share_rows_cannot_be_summed(teach):
    model = teach(table([(text, [label, "all"]) for text, label in pairs(FIRST)]))
    with pytest.raises(IncrementalError, match="may have both"):
        rename_label(model, "apple", "all", merge=True)
    rename_label(model, "apple", "boat", merge=True)
    assert sorted(model.config.label2id) == ["all", "boat", "cloud"]


def test_a_stale_row_does_not_bring_a_retired_label_back(make_trainer, fresh, tmp_path, caplog):
    (trainer := make_trainer(fresh, tiny.rows(FIRST))).train()
    retire_label(fresh, "boat")
    trainer.save_model(tmp_path / "model")
    model, stale = tiny.load(tmp_path / "model"), relabelled(pairs(["boat"], seed=2), boat="Boat")
    make_trainer(model, table(pairs(SECOND) + stale[:1])).train()
    assert sorted(model.config.label2id) == ["apple", "cloud", *SECOND]
    assert "'Boat' were retired" in caplog.text and find_state(model).tasks[-1]["rows_skipped"] == 1
    with pytest.raises(DataError, match="restore_labels"):
        make_trainer(model, table(stale)).train()
    make_trainer(model, tiny.rows(["boat"]), {"restore_labels": True}).train()
    assert tiny.accuracy(model, ["boat"]) > 0.9


@pytest.mark.parametrize("spelled", [str, int])
def test_numbers_that_start_again_for_new_classes_are_refused(make_trainer, fresh, spelled):
    def numbered(topics, seed=0):
        return table([(text, spelled(topics.index(label))) for text, label in pairs(topics, seed=seed)])

    make_trainer(fresh, numbered(FIRST + THIRD)).train()
    make_trainer(fresh, numbered(FIRST + THIRD, seed=1)).train()
    with pytest.raises(DataError, match="nothing like"):
        make_trainer(fresh, numbered([*SECOND, "boat", "cloud"], seed=2)).train()
    (trainer := make_trainer(fresh, numbered([*SECOND, "boat", "cloud"], seed=2), {"trust_label_ids": True})).train()
    assert len(trainer.history) == 3


def test_numbers_too_few_to_check_are_pointed_out(teach, caplog):
    first = relabelled(pairs(FIRST), apple="0", boat="1", cloud="2")
    model = teach(table(first), table(first + relabelled(pairs(["apple"], seed=1), apple="0")))
    assert not caplog.text
    teach(table(relabelled(pairs(SECOND, 3), drum="0", eagle="1")), start=model)
    assert "'0', '1' are added to the model's labels of the same numbers" in caplog.text
