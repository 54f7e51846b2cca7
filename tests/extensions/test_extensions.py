"""A strategy and a task type can each be added from outside, in one short module."""

import copy
import random

import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForQuestionAnswering, Trainer

from hf_incremental import IncrementalError, Strategy, register_task_type
from hf_incremental.checkpoint.locate import attached
from hf_incremental.cli import main
from hf_incremental.tasks import registry
from tests import tiny
from tests.extensions.l2 import L2
from tests.extensions.question_answering import QuestionAnswering
from tests.strategies import hard
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import as_stock, metrics_of

PLAIN = {"replay": "none", "distill": "none", "realign_head": False, "sort_batches": False}


@pytest.mark.parametrize("accumulation", [1, 3])
def test_l2_gives_the_weights_of_a_stock_trainer_with_l2_in_its_loss(make_trainer, accumulation):
    class WithL2(Trainer):
        def compute_loss(self, model, inputs, **_):
            moves = (new - old for new, old in zip(model.bert.parameters(), start.bert.parameters(), strict=True))
            return model(**inputs).loss + 2 * sum(move.square().sum() for move in moves)

    start = tiny.classifier(id2label=dict(enumerate(FIRST)), **hard.NO_DROPOUT).requires_grad_(False)
    ours, free, stock = (copy.deepcopy(start).requires_grad_() for _ in range(3))
    # Each step has all the examples, so their order does not matter.
    rows, args = as_stock(start, tiny.rows(FIRST, 8)), {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 5}
    parts = {"per_device_train_batch_size": 24 // accumulation, "gradient_accumulation_steps": accumulation}
    make_trainer(ours, rows, PLAIN, trainer_kwargs={"strategies": [L2(2)]}, **args, **parts).train()
    make_trainer(free, rows, PLAIN, **args, **parts).train()
    make_trainer(stock, rows, cls=WithL2, per_device_train_batch_size=24, **args).train()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-5, rtol=0)
    assert (free.bert.pooler.dense.weight - stock.bert.pooler.dense.weight).abs().max() > 1e-3


def test_hooks_run_in_order_and_prepare_only_consolidates(make_trainer, stock_model, tmp_path):
    calls = []

    class Noting(Strategy):
        def __getattribute__(self, name):
            calls.extend([name] if name in vars(Strategy) and name[0] != "_" and name != "settings" else [])
            return super().__getattribute__(name)

        def consolidate(self, context, state):
            state.statistics["mine.tasks"] = context.statistics.get("mine.tasks", torch.zeros(1)) + 1

    options = {"strategies": [Noting()]}
    trainer = make_trainer(tiny.load(stock_model), tiny.rows(FIRST), trainer_kwargs=options)
    trainer.prepare()
    trainer.save_model(tmp_path / "prepared")
    assert calls == ["consolidate"]
    model = tiny.load(tmp_path / "prepared")
    make_trainer(model, tiny.rows(SECOND), trainer_kwargs=options, max_steps=1, gradient_accumulation_steps=2).train()
    step = ["before_step", *["before_batch", "penalty"] * 2, "after_backward", "after_step"]
    assert calls[1:] == ["select_examples", "before_task", "while_training", *step, "finalize_model", "consolidate"]
    assert attached(model).statistics["mine.tasks"] == 2


@pytest.mark.parametrize("auto", ["AutoModelForQuestionAnswering", "AutoModelForMultipleChoice", "AutoModel"])
def test_a_model_that_no_task_type_matches_is_refused_by_its_class_name(make_trainer, auto):
    model = getattr(transformers, auto).from_config(tiny.config())
    with pytest.raises(IncrementalError, match=f"No task type matches a {type(model).__name__}\\."):
        make_trainer(model, tiny.rows(FIRST))


def questions(topics, seed=0):
    """The answer is the one word of these topics. The second task's texts have a word of the first task's too."""
    chance, rows = random.Random(seed), []
    for _ in range(200):
        answer, other = (chance.choice(tiny.WORDS[chance.choice(names)]) for names in (topics, FIRST))
        words = [answer, *[other] * (topics != FIRST), *chance.choices(tiny.FILLERS, k=chance.randint(3, 6))]
        chance.shuffle(words)
        place = 1 + words.index(answer)
        rows.append({**tiny.tokenizer()(" ".join(words)), "start_positions": place, "end_positions": place})
    return Dataset.from_list(rows)


def test_question_answering_learns_and_keeps(make_trainer, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(registry, "_LATEST_FIRST", registry.task_types())
    register_task_type(QuestionAnswering)
    trainer = make_trainer(AutoModelForQuestionAnswering.from_config(tiny.config()), questions(FIRST))
    trainer.train()
    trainer.save_model(tmp_path / "first")
    ours, stock = (AutoModelForQuestionAnswering.from_pretrained(tmp_path / "first") for _ in range(2))
    options = {"trainer_kwargs": {"eval_dataset": questions(SECOND, 1)}, "num_train_epochs": 8, "learning_rate": 1e-2}
    make_trainer(stock, questions(SECOND), cls=Trainer, **options).train()
    trainer = make_trainer(ours, questions(SECOND), {"protect": "ewc"}, **options)
    metrics = trainer.train().metrics
    kept, lost = (metrics_of(model, questions(FIRST, 1))["accuracy"] for model in (ours, stock))
    assert kept > max(0.9, lost + 0.3)
    assert metrics["accuracy"] > 0.9 > metrics["accuracy_before"] and "forgotten_in_task" in metrics
    assert len(trainer.predict(questions(SECOND, 1)).predictions) == 2
    trainer.save_model(tmp_path / "second")
    assert main(["report", "--model", str(tmp_path / "second")]) == 0
    assert "question-answering, 2 tasks" in capsys.readouterr().out
