import pytest
import torch
from datasets import Dataset
from transformers import HfArgumentParser, TrainerCallback

from hf_incremental import DataError, IncrementalConfig, IncrementalError
from tests import tiny
from tests.tiny import FIRST, SECOND


def with_labels(*labels):
    return Dataset.from_dict({"text": ["druma"] * len(labels), "label": list(labels)})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "nothing to learn"),
        (with_labels(), "no rows"),
        (tiny.rows(SECOND).remove_columns("label"), "no label column"),
        (tiny.rows(SECOND).remove_columns("text"), "no obvious text column"),
        (with_labels("drum", None), "Row 1 has no label"),
        (with_labels("drum", " "), "Row 1 has no label"),
        (with_labels(0, -1), "Row 1 has the label id -1"),
        (with_labels(0, 10**9), "Expected 0 to 49,999"),
        (with_labels(0.5, 1.5), "Expected one label a row"),
        (with_labels([0, 1], [1]), "Expected one label a row"),
        (Dataset.from_dict({"text": ["druma", None], "label": ["drum", "drum"]}), "Row 1 has None"),
    ],
)
def test_bad_rows_are_named_and_change_nothing(make_trainer, first_task, rows, message):
    model = tiny.load(first_task)
    with pytest.raises(DataError, match=message):
        make_trainer(model, rows).train()
    assert tiny.same_weights(tiny.weights(model), tiny.weights(tiny.load(first_task)))


def test_a_first_task_needs_two_labels(make_trainer):
    with pytest.raises(DataError, match="at least two labels"):
        make_trainer(tiny.classifier(), tiny.rows(["apple"])).train()


def test_a_nan_loss_undoes_the_task_and_allows_another_try(make_trainer, first_task):
    model = tiny.load(first_task)
    trainer = make_trainer(model, tiny.rows(SECOND), learning_rate=1e30)
    with pytest.raises(IncrementalError, match="NaN"):
        trainer.train()
    assert tiny.same_weights(tiny.weights(model), tiny.weights(tiny.load(first_task)))
    assert list(model.config.id2label.values()) == FIRST
    trainer.args.learning_rate = 1e-3
    trainer.train()
    assert len(trainer.history) == 2
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9


def test_weights_that_the_last_step_breaks_are_not_kept(make_trainer, first_task):
    class Break(TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            model.bert.pooler.dense.bias.data[0] = torch.nan

    model = tiny.load(first_task)
    with pytest.raises(IncrementalError, match="NaN"):
        make_trainer(model, tiny.rows(SECOND), trainer_kwargs={"callbacks": [Break]}).train()
    assert model.bert.pooler.dense.bias.isfinite().all()


def test_an_interrupted_task_can_be_saved(make_trainer, first_task, tmp_path):
    class Interrupt(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND), trainer_kwargs={"callbacks": [Interrupt]})
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert make_trainer(tiny.load(tmp_path / "saved"), None).history[-1]["labels_added"] == SECOND


def test_shutoff_without_a_state_holds_what_the_models_own_predictions_need(make_trainer, stock_model):
    model, config = tiny.load(stock_model), {"protect": "shutoff", "shutoff_mode": "hard", "shutoff_share": 0.8}
    before = tiny.weights(model.bert.encoder)
    make_trainer(model, tiny.rows(SECOND), config | {"allow_forgetting": True}).train()
    moved = torch.cat([(value != before[name]).flatten() for name, value in model.bert.encoder.state_dict().items()])
    assert 0.05 < moved.float().mean() < 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay": "all"}, "`replay` must be one of auto, fdr"),
        ({"replay_per_label": 0}, "whole number, at least 1"),
        ({"replay_per_label": 2.5}, "whole number"),
        ({"alpha": float("nan")}, "`alpha` must be a number"),
        ({"shutoff_share": 50}, "0 to 1"),
        ({"fdr_fraction": 0.1}, "needs replay='fdr'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(IncrementalError, match=message):
        IncrementalConfig(**settings)


def test_the_config_is_read_by_hf_argument_parser():
    flags = ["--replay", "fdr", "--replay_per_label", "3", "--no_realign_head"]
    (config,) = HfArgumentParser(IncrementalConfig).parse_args_into_dataclasses(flags)
    assert config == IncrementalConfig(replay="fdr", replay_per_label=3, realign_head=False)


def test_another_tasks_checkpoint_is_not_resumed(make_trainer):
    trainer = make_trainer(tiny.classifier(), tiny.rows(FIRST), save_strategy="epoch")
    trainer.train()
    trainer.train_dataset = tiny.rows(FIRST, seed=1)
    with pytest.raises(IncrementalError, match="not a checkpoint of this task"):
        trainer.train(resume_from_checkpoint=True)
    assert len(trainer.history) == 1


def test_other_rows_replace_an_interrupted_task(make_trainer, first_task):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.remove_callback(self)
            raise KeyboardInterrupt

    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND), trainer_kwargs={"callbacks": [Interrupt]})
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train_dataset = tiny.rows(tiny.THIRD)
    trainer.train()
    assert list(trainer.model.config.id2label.values()) == FIRST + tiny.THIRD


def test_a_callbacks_save_waits_for_the_state(make_trainer, first_task, tmp_path):
    class Save(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            trainer.save_model(tmp_path / "saved")

    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND), trainer_kwargs={"callbacks": [Save]})
    trainer.train()
    assert len(make_trainer(tiny.load(tmp_path / "saved"), None).history) == 2
