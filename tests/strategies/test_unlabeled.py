"""A model without a state is protected by inputs that it labels itself, or the task is refused."""

import pytest
import torch
import transformers
from datasets import Dataset

from hf_incremental import IncrementalError
from hf_incremental.checkpoint.locate import attached
from hf_incremental.cli import main
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.pseudo_rehearsal import unlabeled
from tests import tiny
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import as_stock, metrics_of, scored, with_two_topics

OLD = tiny.rows(FIRST, 32, seed=5)["text"][:]
NEW = tiny.rows(["drum"], 24, seed=5)["text"][:]


def test_left_out_scores_are_those_of_a_ridge_regression_without_each_row():
    features, targets = torch.randn(20, 6), torch.arange(20)[:, None] < 8
    whiten = LabelStatistics.empty(6).add(features, targets[:, 0].long()).whitening()
    inputs = ((features - features.mean(0)) @ whiten).double()
    inputs = torch.cat([inputs / inputs.square().sum(1).mean().sqrt(), torch.ones(20, 1)], 1)
    for row, score in enumerate(unlabeled.left_out_scores(features, targets)):
        x, y = inputs[torch.arange(20) != row], targets[torch.arange(20) != row].double()
        torch.testing.assert_close(score, inputs[row] @ torch.linalg.solve(x.T @ x + torch.eye(7), x.T @ y))


def test_a_few_labels_without_any_inputs_are_refused_and_nothing_changes(make_trainer, stock_model):
    model = tiny.load(stock_model)
    before = tiny.weights(model)
    with pytest.raises(IncrementalError, match=r"'apple'.*--unlabeled.*allow_forgetting"):
        make_trainer(model, tiny.rows(SECOND)).train()
    assert tiny.same_weights(before, tiny.weights(model))
    make_trainer(model, tiny.rows(SECOND), {"allow_forgetting": True}).train()
    assert tiny.accuracy(model, SECOND) > 0.9


def test_a_task_that_shows_the_old_labels_needs_no_inputs(make_trainer, stock_model):
    make_trainer(model := tiny.load(stock_model), tiny.rows(FIRST + SECOND, 12)).train()
    assert attached(model).labels == FIRST + SECOND


@pytest.mark.parametrize("prepared", [False, True])
def test_a_fifth_of_the_inputs_may_belong_to_the_new_label(make_trainer, stock_model, prepared):
    model, options = tiny.load(stock_model), {"unlabeled_dataset": OLD + NEW}
    if prepared:
        make_trainer(model, None, trainer_kwargs=options).prepare()
    trainer = make_trainer(model, tiny.rows(["drum"]), trainer_kwargs={} if prepared else options)
    assert trainer.train().metrics["forgotten_in_task"] < 0.1
    assert min(tiny.accuracy(model, FIRST), tiny.accuracy(model, ["drum"])) > 0.95
    stored = attached(model).replay.to_pandas()
    assert stored["label"].value_counts().max() <= 10 and set(stored["label"]) == {*FIRST, "drum"}
    # The next task needs none.
    make_trainer(model, tiny.rows(SECOND[1:])).train()
    assert tiny.accuracy(model, FIRST + SECOND) > 0.95


def test_screening_leaves_out_the_new_label_s_inputs_and_no_others(make_trainer, stock_model):
    def left_out(inputs):
        trainer = make_trainer(
            tiny.load(stock_model), tiny.rows(["drum"]), trainer_kwargs={"unlabeled_dataset": inputs}
        )
        trainer.train()
        return trainer.history[-1]["unlabeled_left_out"]

    assert left_out(OLD) == 0 and 16 <= left_out(OLD + NEW) <= 32


@pytest.mark.parametrize(
    ("settings", "rows", "metric"),
    [({"num_labels": 1}, scored, "loss"), ({"problem_type": "multi_label_classification"}, with_two_topics, "f1")],
)
def test_a_regression_and_a_multi_label_model(make_trainer, settings, rows, metric):
    names = {} if "num_labels" in settings else {"id2label": dict(enumerate(FIRST))}
    model = tiny.classifier(**settings, **names)
    make_trainer(model, as_stock(model, rows(FIRST)), cls=transformers.Trainer, num_train_epochs=15).train()
    with pytest.raises(IncrementalError, match="--unlabeled"):
        make_trainer(model, rows(SECOND)).train()
    with pytest.raises(IncrementalError, match="only 1 unlabelled"):
        make_trainer(model, rows(SECOND), trainer_kwargs={"unlabeled_dataset": OLD[:1]}).train()
    options = {"unlabeled_dataset": rows(FIRST, 2)["text"][:] + rows(SECOND, 2)["text"][:20]}
    found = make_trainer(model, rows(SECOND), trainer_kwargs=options, num_train_epochs=5).train().metrics
    assert found["forgotten_in_task"] < 0.5
    for later in (None, tiny.rows(tiny.THIRD).map(lambda row: {"label": 1.0 if metric == "loss" else [row["label"]]})):
        if later:
            make_trainer(model, later).train()
        old, new = (metrics_of(model, rows(topics, 1))[metric] for topics in (FIRST, SECOND))
        assert max(old, new) < 0.3 if metric == "loss" else min(old, new) > 0.9


def test_a_language_model_replays_the_texts(make_trainer):
    model = transformers.AutoModelForCausalLM.from_config(tiny.config("gpt2"))
    old, new = (tiny.rows(topics).select_columns("text") for topics in (FIRST, SECOND))
    make_trainer(model, old, {"replay": "none"}).train()
    make_trainer(model, new, {"replay_rows": 60}, trainer_kwargs={"unlabeled_dataset": OLD}).train()
    stored = attached(model).replay.filter(lambda row: row["task"] == 0)
    known = [ids[:4] for ids in tiny.tokenizer()(OLD)["input_ids"]]
    assert len(stored) and all(ids[:4] in known for ids in stored["input_ids"])


@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_the_command_prepares_and_learns(stock_model, tmp_path, capsys, suffix):
    (traffic := tmp_path / f"traffic.{suffix}").write_text("\n".join(["text"] * (suffix == "csv") + OLD + NEW))
    Dataset.to_csv(tiny.rows(["drum"]), tmp_path / "new.csv")
    learn = ["learn", "--train", tmp_path / "new.csv", "--output", tmp_path / "out", "--model"]
    assert main(list(map(str, [*learn, stock_model]))) == 2 and "--allow-forgetting" in capsys.readouterr().err
    if suffix == "csv":
        prepare = ["prepare", "--model", stock_model, "--unlabeled", traffic, "--output", tmp_path / "ready"]
        assert main(list(map(str, prepare))) == 0
    flags = [tmp_path / "ready"] if suffix == "csv" else [stock_model, "--unlabeled", traffic]
    assert main(list(map(str, learn + flags))) == 0 and "Unlabelled" in capsys.readouterr().out
    assert tiny.accuracy(tiny.load(tmp_path / "out"), [*FIRST, "drum"]) > 0.9


def test_the_inputs_are_read_from_the_named_column(stock_model, tmp_path):
    rows = tiny.rows(["drum"]).rename_column("text", "clean")
    rows.add_column("text", ["private"] * len(rows)).to_csv(tmp_path / "new.csv")
    Dataset.from_dict({"text": [f"private {at}" for at in range(len(OLD))], "clean": OLD}).to_csv(tmp_path / "in.csv")
    flags = ["--train", tmp_path / "new.csv", "--unlabeled", tmp_path / "in.csv", "--text-column", "clean"]
    assert main(list(map(str, ["learn", "--model", stock_model, "--output", tmp_path / "out", *flags]))) == 0
    stored = Dataset.from_parquet(str(tmp_path / "out" / "incremental" / "replay.parquet"))["text"][:]
    assert set(stored) & set(OLD) and not any("private" in text for text in stored)


def test_prepared_inputs_keep_to_a_published_form_s_fraction(make_trainer, stock_model):
    make_trainer(model := tiny.load(stock_model), None, trainer_kwargs={"unlabeled_dataset": OLD}).prepare()
    make_trainer(model, tiny.rows(["drum"]), {"replay": "fdr", "fdr_fraction": 0.1}).train()
    assert len(attached(model).replay) < len(OLD) / 3
