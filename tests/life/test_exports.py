"""Cumulative exports and corrections."""

import random
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForTokenClassification

from hf_incremental import DataError, IncrementalError, forget_rows, merge_models, rename_label, retire_label
from hf_incremental.checkpoint.locate import attached
from hf_incremental.data.encoding import Encoder
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from tests import tiny
from tests.life.rows import assert_same_model, counts, pairs, relabelled, table
from tests.tiny import FIRST, SECOND, THIRD
from tests.trainer import test_task_types as heads

FORMAT_1 = Path(__file__).parents[1] / "checkpoint" / "format_1"


def latest(model, *names):
    return [attached(model).tasks[-1].get(name, 0) for name in names]


def test_an_export_with_corrections_and_twins_equals_one_fit(teach):
    right = pairs(FIRST) + pairs(FIRST)[:3]
    final = right + pairs(SECOND) + right[:1]
    model = teach(table(relabelled(right[:10], apple="boat") + right[10:]), table(final))
    assert_same_model(model, teach(table(final)))
    assert latest(model, "rows", "rows_known", "rows_corrected", "corrections_right") == [71, 83, 10, 10]


def test_known_texts_are_not_even_tokenized(teach, monkeypatch):
    model, seen, tokens = teach(tiny.rows(FIRST)), [], Encoder.tokens
    monkeypatch.setattr(Encoder, "tokens", lambda self, items: seen.extend(items) or tokens(self, items))
    teach(table(pairs(FIRST) + pairs(THIRD)), start=model)
    assert {item["label"] for item in seen} == {"fern"}


def test_fine_tuning_counts_a_row_once_and_never_trains_on_a_held_out_one(make_trainer):
    model, first = tiny.classifier(), pairs(FIRST, 60)
    make_trainer(model, table(first)).train()
    held, before = {row["text"] for row in attached(model).replay if row["held_out"]}, counts(model)
    scored = {"eval_dataset": table(first[:7] + pairs(FIRST, 5, seed=3))}
    make_trainer(model, table(first + pairs(SECOND)), trainer_kwargs=scored).train()
    assert counts(model) == before | {"drum": 30, "eagle": 30}
    assert held and held == {row["text"] for row in attached(model).replay if row["held_out"]}
    assert latest(model, "rows", "rows_known") == [60, 180]
    assert latest(model, "evaluation")[0]["trained_rows_left_out"] >= len({text for text, _ in first[:7]} - held)


def test_fine_tuning_splits_a_label_by_corrections(make_trainer):
    model, rows = tiny.classifier(), pairs(FIRST + SECOND)
    make_trainer(model, table(relabelled(rows, drum="broad", eagle="broad"))).train()
    make_trainer(model, table(relabelled(rows, eagle="broad"))).train()
    assert (counts(model)["broad"], latest(model, "labels_left")) == (29, [{"broad": 30}])
    assert tiny.accuracy(model, ["drum"]) > 0.9
    make_trainer(model, table(rows)).train()
    assert (counts(model)["broad"], latest(model, "labels_left")) == (0, [{"broad": 0}])
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9 and "broad" not in attached(model).replay["label"][:]
    retire_label(model, "broad")
    assert sorted(model.config.label2id) == FIRST + SECOND


def test_removing_rows_restores_a_labels_gaussian():
    own, strangers, other = torch.randn(200, 8), torch.randn(100, 8) + 4, torch.randn(50, 8)
    ids = torch.tensor([0] * 200 + [1] * 50)
    clean = LabelStatistics.empty(8).add(torch.cat([own, other]), ids)
    left = clean.add(strangers, ids[:100]).remove(strangers, ids[:100])
    torch.testing.assert_close((left.counts, left.means), (clean.counts, clean.means), atol=1e-4, rtol=0)
    assert left.scatter().trace() < 1.5 * clean.scatter().trace() < clean.add(strangers, ids[:100]).scatter().trace()


def test_a_tagger_learns_only_new_sentences(make_trainer):
    model, first = AutoModelForTokenClassification.from_config(tiny.config()), heads.tagged(FIRST)
    make_trainer(model, first, max_steps=2).train()
    make_trainer(model, Dataset.from_list([*first, *heads.tagged(SECOND)]), max_steps=2).train()
    assert latest(model, "rows", "rows_known") == [len(heads.tagged(SECOND)), len(first)]


@pytest.mark.parametrize(
    ("before", "after"), [(["a", "b"], ["a"]), (["a"], ["b"]), (1.0, 7.0)], ids=["fewer", "other", "number"]
)
def test_lists_and_numbers_are_corrected_too(teach, before, after):
    rest = [(text, 3.0 if before == 1.0 else [label, "a"]) for text, label in pairs(FIRST)]
    rows = [rest + [(text, target) for text, _ in pairs(THIRD)] for target in (before, after)]
    ours, theirs = teach(*map(table, rows)), teach(table(rows[1]))
    columns = [theirs.config.label2id[label] for label in ours.config.label2id]
    torch.testing.assert_close(
        tiny.logits(ours, table(rows[1])), tiny.logits(theirs, table(rows[1]))[:, columns], atol=0.02, rtol=0.01
    )


def test_overlapping_lists_remove_each_learned_row_once(teach):
    rows = pairs(FIRST + SECOND)
    model = teach(table(rows[:100]), table(rows))
    lists = [table(rows[80:110]), table(rows[100:115] + pairs(THIRD)).remove_columns("label")]
    assert [forget_rows(model, one, tiny.tokenizer()) for one in lists] == [30, 5]
    assert_same_model(model, teach(table(rows[:80] + rows[115:])))


def test_merging_needs_the_rows_that_branches_share(teach):
    first, shared = pairs(FIRST), pairs(THIRD)
    base = teach(table(first))
    left, right = (
        teach(table(shared + pairs(["drum"])), start=base),
        teach(table(pairs(["eagle"]) + shared), start=base),
    )
    for branch, gone in ((left, first[:5]), (right, first[3:8])):
        forget_rows(branch, table(gone), tiny.tokenizer())
    with pytest.raises(IncrementalError, match=r"same rows \(32\).*lacks 2 of them"):
        merge_models(left, right, base, table(shared), tiny.tokenizer())
    merge_models(left, right, base, table(first + shared), tiny.tokenizer())
    assert_same_model(left, teach(table(first[8:] + shared + pairs(["drum"]) + pairs(["eagle"]))))
    assert len(attached(left).ledger) == 172


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_changes_equals_one_fit(teach, make_trainer, tmp_path, seed):
    chance, rows = random.Random(seed), pairs(FIRST + SECOND, 12)
    coming = chance.sample(pairs(FIRST + SECOND + THIRD, 40, seed=1), 240)
    coming = [row for row in coming if row[0] not in dict(rows)]
    model, names = teach(table(rows)), {}

    def arrivals(count):
        return relabelled([coming.pop() for _ in range(count)], **names)

    for step in chance.sample(["export", "export", "tiny", "correct", "forget", "join", "rename", "branch", "save"], 9):
        labels = sorted({label for _, label in rows})
        if step == "export":
            rows = [(text, chance.choice(labels) if chance.random() < 0.1 else label) for text, label in rows]
            rows += arrivals(20) + chance.sample(rows, 3)
            model = teach(table(chance.sample(rows, len(rows))), start=model)
        elif step == "tiny":
            rows += (new := arrivals(2))
            model = teach(table(new), start=model)
        elif step == "correct":
            fixed = {text: "split" for text, _ in chance.sample(rows, 6)}
            rows = [(text, fixed.get(text, label)) for text, label in rows]
            model = teach(table([row for row in rows if row[0] in fixed]), start=model)
        elif step == "forget":
            gone = chance.sample(rows, 8)
            rows = [row for row in rows if row[0] not in dict(gone)]
            for part in (gone[:5], gone[3:]):
                forget_rows(model, table(part), tiny.tokenizer())
        elif step in ("join", "rename"):
            old, new = chance.sample([label for label in labels if label != "split"], 2)
            new = new if step == "join" else "renamed"
            rename_label(model, old, new, merge=step == "join")
            rows, names = relabelled(rows, **{old: new}), dict(relabelled(names.items(), **{old: new})) | {old: new}
        elif step == "branch":
            new = arrivals(15)
            left, right = (teach(table(part), start=model) for part in (new[:10], new[5:]))
            merge_models(left, right, model, table(new), tiny.tokenizer())
            model, rows = left, rows + new
        else:
            make_trainer(model, None).save_model(tmp_path / "saved")
            model = tiny.load(tmp_path / "saved")
    assert_same_model(model, teach(table(rows)))


def test_format_1_knows_its_rows_again_in_an_export_that_has_grown(teach, caplog):
    old, export = tiny.load(FORMAT_1 / "ssfn"), pairs(THIRD) + pairs(FIRST) + pairs(SECOND)
    model = teach(table(export), start=old)
    assert (len(attached(model).ledger), attached(model).ledger.unlisted, caplog.text) == (180, (), "")
    assert_same_model(model, teach(table(pairs(THIRD) + pairs(SECOND)), start=old))
    assert_same_model(model, teach(tiny.rows(FIRST), table(export).shuffle(seed=0), start=old))
    teach(table(export).shuffle(seed=0), start=old)
    assert "About 100% of the rows of task 1" in caplog.text and "no ledger of 90 rows" in caplog.text


def test_format_1_forgets_overlapping_lists_once(teach):
    ours, theirs, rows = tiny.load(FORMAT_1 / "ssfn"), tiny.load(FORMAT_1 / "ssfn"), pairs(FIRST)
    assert [forget_rows(ours, table(part), tiny.tokenizer()) for part in (rows[:10], rows[5:15])] == [10, 5]
    forget_rows(theirs, table(rows[:15]), tiny.tokenizer())
    assert_same_model(ours, theirs)
    with pytest.raises(DataError, match="need their labels"):
        forget_rows(ours, table(rows[20:]).remove_columns("label"), tiny.tokenizer())


def test_a_fine_tuned_checkpoint_of_format_1_counts_an_export_once(make_trainer):
    model = tiny.load(FORMAT_1 / "classification")
    trainer = make_trainer(model, table(pairs(FIRST, 50) + pairs(SECOND)))
    before = counts(model)
    trainer.train()
    assert counts(model) == before | {"drum": 30, "eagle": 30}
