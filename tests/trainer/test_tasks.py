import copy

import peft
import pytest
import torch
from datasets import ClassLabel, Dataset, concatenate_datasets
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, Trainer, pipeline

from hf_incremental import IncrementalTrainer, add_labels
from hf_incremental.checkpoint.locate import attached
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD

PLAIN = {"replay": "none", "distill": "none", "realign_head": False}


def test_defaults_keep_what_plain_fine_tuning_forgets(make_trainer, first_task):
    kept, forgot = tiny.load(first_task), tiny.load(first_task)
    args = {"num_train_epochs": 30, "learning_rate": 1e-2}
    make_trainer(kept, tiny.rows(SECOND), **args).train()
    add_labels(forgot, SECOND)
    rows = tiny.tokenized(tiny.rows(SECOND)).map(lambda row: {"label": forgot.config.label2id[row["label"]]})
    make_trainer(forgot, rows, cls=Trainer, **args).train()
    assert tiny.accuracy(kept, FIRST) > 0.9
    assert tiny.accuracy(kept, SECOND) > 0.9
    assert tiny.accuracy(forgot, SECOND) > 0.9
    assert tiny.accuracy(forgot, FIRST) < 0.6


@pytest.mark.parametrize("kind", ["distilbert", "roberta", "gpt2", "llama"])
def test_other_architectures(make_trainer, kind, tmp_path):
    trainer = make_trainer(tiny.classifier(kind), tiny.rows(FIRST), num_train_epochs=4)
    trainer.train()
    trainer.save_model(tmp_path / "one")
    model = tiny.load(tmp_path / "one")
    make_trainer(model, tiny.rows(SECOND), num_train_epochs=4).train()
    assert min(tiny.accuracy(model, FIRST), tiny.accuracy(model, SECOND)) > 0.85


def test_one_trainer_a_copied_model_and_a_reloaded_one_continue_alike(make_trainer, tmp_path):
    trainer = make_trainer(tiny.classifier(), tiny.rows(FIRST))
    trainer.train()
    trainer.save_model(tmp_path / "one")
    others = [copy.deepcopy(trainer.model), tiny.load(tmp_path / "one")]
    before = tiny.weights(trainer.model)
    trainer.train_dataset = tiny.rows(SECOND)
    trainer.train()
    assert [task["labels_added"] for task in trainer.history] == [FIRST, SECOND]
    assert not torch.equal(before["bert.pooler.dense.weight"], trainer.model.bert.pooler.dense.weight)
    for model in others:
        make_trainer(model, tiny.rows(SECOND)).train()
        assert tiny.same_weights(tiny.weights(model), tiny.weights(trainer.model))


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_the_grown_head_trains_on_a_reused_trainer(make_trainer, own_optimizer):
    model = tiny.classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < 60))
    given = {"optimizers": (optimizer, schedule)} if own_optimizer else {}
    trainer = make_trainer(model, tiny.rows(FIRST), PLAIN, trainer_kwargs=given, max_steps=60)
    trainer.train()
    trainer.train_dataset = tiny.rows(SECOND)
    trainer.train()
    assert not torch.equal(model.classifier.weight[3], model.classifier.weight[4])
    assert tiny.accuracy(model, SECOND) > 0.9


def test_a_task_may_bring_old_labels_new_ones_or_both(make_trainer, first_task):
    trainer = make_trainer(tiny.load(first_task), tiny.rows(["boat"], seed=1))
    trainer.train()
    trainer.train_dataset = tiny.rows(["fern", "apple"], seed=2)
    trainer.train()
    assert [task["labels_added"] for task in trainer.history[1:]] == [[], THIRD]
    assert attached(trainer.model).statistics["counts"].tolist() == [60, 60, 30, 30]
    assert trainer.history[-1]["replay_rows"] == 40
    assert tiny.accuracy(trainer.model, FIRST + THIRD) > 0.9


def test_a_class_label_is_matched_by_name(make_trainer, first_task):
    names = ["eagle", "fern", "cloud", "drum"]
    rows = tiny.rows(["eagle", "cloud", "drum"]).cast_column("label", ClassLabel(names=names))
    trainer = make_trainer(tiny.load(first_task), rows)
    trainer.train()
    assert list(trainer.model.config.id2label.values()) == [*FIRST, "eagle", "drum"]
    output = trainer.predict(rows)
    assert output.label_ids[[0, 30, 60]].tolist() == [3, 2, 4]
    assert (output.predictions.argmax(1) == output.label_ids).mean() > 0.9


def test_bare_integers_are_the_models_ids(make_trainer, first_task):
    rows = tiny.rows(["boat", "drum"])
    rows = Dataset.from_dict({"text": rows["text"][:], "label": [1] * 30 + [3] * 30})
    model = tiny.load(first_task)
    make_trainer(model, rows).train()
    assert list(model.config.id2label.values()) == [*FIRST, "LABEL_3"]
    assert (tiny.logits(model, rows).argmax(1) == torch.tensor(rows["label"][:])).float().mean() > 0.9


@pytest.mark.parametrize("config", [{}, {"realign_head": False, "distill": "none"}])
def test_a_fresh_heads_labels_wait_for_their_rows(make_trainer, config):
    model = tiny.classifier(id2label=dict(enumerate(SECOND + FIRST)))
    trainer = make_trainer(model, tiny.rows(FIRST), config)
    trainer.train()
    assert trainer.history[0]["labels_added"] == FIRST
    assert tiny.logits(model, tiny.rows(SECOND + FIRST)).argmax(1).min() >= 2
    make_trainer(model, tiny.rows(SECOND), config, num_train_epochs=20 if config else 2).train()
    assert tiny.accuracy(model, SECOND) > 0.9


@pytest.mark.parametrize("placeholders", [False, True])
def test_a_stock_classifier_keeps_its_labels_without_any_old_rows(make_trainer, stock_model, placeholders):
    model = tiny.load(stock_model, **({"id2label": {i: f"LABEL_{i}" for i in range(3)}} if placeholders else {}))
    old = tiny.rows(FIRST, seed=5)
    before = tiny.logits(model, old).argmax(1)
    trainer = make_trainer(model, tiny.rows(SECOND), {"allow_forgetting": True}, learning_rate=1e-3)
    trainer.train()
    assert trainer.history[0]["labels_added"] == SECOND
    assert (tiny.logits(model, old).argmax(1) == before).float().mean() > 0.8
    assert tiny.accuracy(model, SECOND) > 0.8


@pytest.mark.parametrize(
    "config", [{}, {"protect": "shutoff", "alpha": 0.3}, {"protect": "shutoff", "shutoff_mode": "hard"}]
)
def test_gradient_accumulation_equals_one_large_batch(make_trainer, first_task, config):
    """90 rows an epoch, so that the last step's batches are uneven. SGD shows a wrong scale, which Adam would hide."""
    models = [tiny.load(first_task), tiny.load(first_task)]
    for model, (size, steps) in zip(models, [(16, 1), (4, 4)], strict=True):
        make_trainer(
            model,
            tiny.rows(SECOND),
            config,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            per_device_eval_batch_size=16,
            optim="sgd",
            learning_rate=0.005,
            max_grad_norm=0,
            train_sampling_strategy="group_by_length",
        ).train()
    start, large, small = (model.bert.state_dict() for model in [tiny.load(first_task), *models])
    assert max((large[name] - start[name]).abs().max() for name in start) > 1e-3
    torch.testing.assert_close(small, large, atol=1e-5, rtol=0)


def test_distillation_holds_features_also_under_a_subclass_loss(make_trainer, first_task):
    class OwnLoss(IncrementalTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)

    def drift(distill):
        model = tiny.load(first_task)
        inputs = tiny.tokenizer()(tiny.rows(SECOND)["text"][:], padding=True, return_tensors="pt")
        before = model.bert(**inputs).pooler_output
        make_trainer(model, tiny.rows(SECOND), {"distill": distill}, cls=OwnLoss, num_train_epochs=6).train()
        return (model.eval().bert(**inputs).pooler_output - before).norm()

    assert drift("features") < drift("none") / 2


def test_accuracy_is_measured_only_on_rows_that_were_not_trained_on(make_trainer, first_task):
    model, new = tiny.load(first_task), tiny.rows(SECOND)
    unseen = Dataset.from_dict(
        {"text": ["applea appleb", "boata boatb", "druma drumb"], "label": ["apple", "cloud", "drum"]}
    )
    trainer = make_trainer(model, new)
    stored = attached(model).replay.select_columns(["text", "label"])
    trainer.eval_dataset = concatenate_datasets([stored, new, unseen])
    metrics = trainer.train().metrics
    measured = trainer.history[-1]["evaluation"]
    assert (measured["old_rows"], measured["new_rows"], measured["trained_rows_left_out"]) == (2, 1, 90)
    assert (metrics["old_accuracy_before"], metrics["old_accuracy"], metrics["new_accuracy"]) == (0.5, 0.5, 1.0)


def test_resuming_gives_the_weights_of_an_uninterrupted_run(make_trainer, first_task, tmp_path):
    whole, resumed = tiny.load(first_task), tiny.load(first_task)
    make_trainer(whole, tiny.rows(SECOND), {"protect": "shutoff"}, save_strategy="steps", save_steps=8).train()
    make_trainer(resumed, tiny.rows(SECOND), {"protect": "shutoff"}).train(str(tmp_path / "run" / "checkpoint-8"))
    assert tiny.same_weights(tiny.weights(whole), tiny.weights(resumed))


def test_the_best_checkpoint_is_the_one_consolidated(make_trainer, first_task, tmp_path):
    scores = iter([0.0, 1.0, 0.5])
    extra = {"eval_dataset": tiny.rows(SECOND, seed=1), "compute_metrics": lambda _: {"score": next(scores)}}
    trainer = make_trainer(
        tiny.load(first_task),
        tiny.rows(SECOND),
        trainer_kwargs=extra,
        num_train_epochs=3,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="score",
    )
    trainer.train()
    trainer.save_model()
    best, saved = tiny.load(tmp_path / "run" / "checkpoint-12"), tiny.load(tmp_path / "run")
    assert tiny.same_weights(tiny.weights(best.bert), tiny.weights(saved.bert))
    assert len(make_trainer(saved, None).history) == 2


def test_model_init_starts_each_run_from_the_checkpoint(make_trainer, first_task):
    trainer = make_trainer(None, tiny.rows(SECOND), trainer_kwargs={"model_init": lambda: tiny.load(first_task)})
    trainer.train()
    trainer.train()
    assert len(trainer.history) == 2
    assert tiny.accuracy(trainer.model, FIRST + SECOND) > 0.9


def test_mixed_precision_and_activation_checkpointing(make_trainer, first_task):
    trainer = make_trainer(
        tiny.load(first_task), tiny.rows(SECOND), {"protect": "shutoff"}, bf16=True, **{tiny.CHECKPOINTING: True}
    )
    trainer.train()
    trainer.save_model()
    classify = pipeline("text-classification", trainer.args.output_dir)
    assert [answer["label"] for answer in classify(["boata boatb the boatc", "eaglea a eagleb eagled"])] == [
        "boat",
        "eagle",
    ]


def test_training_leaves_no_hooks_or_changed_dropout(make_trainer, first_task):
    model = tiny.load(first_task)
    make_trainer(model, tiny.rows(SECOND), {"protect": "shutoff"}).train()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert model.dropout.p == 0.1


def test_outputs_that_were_never_trained_do_not_count_as_learned(make_trainer, stock_model):
    grown = tiny.load(stock_model)
    add_labels(grown, SECOND)
    for model in (grown, tiny.classifier("gpt2", id2label=dict(enumerate(SECOND)))):
        trainer = make_trainer(model, tiny.rows(SECOND), {"allow_forgetting": True})
        trainer.evaluate(tiny.rows(SECOND))
        trainer.train()
        assert trainer.history[0]["labels_added"] == SECOND


def test_the_vocabulary_may_grow_between_tasks(make_trainer, first_task):
    model = tiny.load(first_task)
    model.resize_token_embeddings(len(tiny.VOCABULARY) + 3)
    make_trainer(model, tiny.rows(SECOND), {"protect": "shutoff"}).train()
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9


@pytest.mark.parametrize(("kind", "epochs"), [("bert", 3), ("gpt2", 6), ("bart", 6)])
def test_lightly_trained_stock_classifiers_keep_their_labels(make_trainer, kind, epochs):
    old = FIRST + SECOND
    model = tiny.classifier(kind, id2label=dict(enumerate(old)))
    make_trainer(
        model, tiny.tokenized(tiny.rows(old)).class_encode_column("label"), cls=Trainer, num_train_epochs=epochs
    ).train()
    before = tiny.accuracy(model, old)
    make_trainer(model, tiny.rows(THIRD), {"allow_forgetting": True}, learning_rate=3e-4).train()
    assert before > 0.8
    assert tiny.accuracy(model, old) > before - 0.15
    assert tiny.accuracy(model, THIRD) > 0.7


def test_one_label_without_counter_examples_leaves_the_encoder_alone(make_trainer, first_task):
    model = tiny.load(first_task)
    make_trainer(model, tiny.rows(THIRD), {"replay": "none"}).train()
    assert tiny.same_weights(tiny.weights(model.bert), tiny.weights(tiny.load(first_task).bert))
    assert tiny.accuracy(model, FIRST + THIRD) > 0.9


def with_lora(folder):
    torch.manual_seed(0)
    return peft.get_peft_model(tiny.load(folder), peft.LoraConfig(task_type="SEQ_CLS"))


def test_an_adapter_resumes_with_its_grown_head(make_trainer, first_task, tmp_path):
    whole, resumed = with_lora(first_task), with_lora(first_task)
    make_trainer(whole, tiny.rows(SECOND), {"protect": "ewc"}, save_strategy="steps", save_steps=8).train()
    make_trainer(resumed, tiny.rows(SECOND), {"protect": "ewc"}).train(str(tmp_path / "run" / "checkpoint-8"))
    assert tiny.same_weights(tiny.weights(whole), tiny.weights(resumed))


def test_early_stopping_consolidates_the_best_adapter(make_trainer, first_task, tmp_path):
    scores, model = iter([0.0, 1.0, 0.5]), with_lora(first_task)
    extra = {"eval_dataset": tiny.rows(SECOND, seed=1), "compute_metrics": lambda _: {"score": next(scores)}}
    args = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "score"}
    extra["callbacks"] = [EarlyStoppingCallback()]
    trainer = make_trainer(
        model, tiny.rows(SECOND), None, trainer_kwargs=extra, num_train_epochs=9, load_best_model_at_end=True, **args
    )
    assert trainer.train().global_step == 18
    best = load_file(tmp_path / "run" / "checkpoint-12" / "adapter_model.safetensors")
    kept = peft.get_peft_model_state_dict(model)
    assert all(torch.equal(kept[name], best[name]) for name in best if "lora_" in name)
    assert any("lora_" in name for name in attached(model).importance)
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9
