"""Ordinary scripts do under `IncrementalTrainer` what they do under `Trainer`. `cls` is either."""

import copy
import random

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from torch.nn import functional
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from hf_incremental import IncrementalError, IncrementalTrainer, attach_ssfn_head
from hf_incremental.strategies import context
from tests import tiny
from tests.strategies import hard
from tests.tiny import FIRST, SECOND
from tests.trainer.test_language import language_model, texts, tokenizer

ALL = FIRST + SECOND


@pytest.fixture(params=[Trainer, IncrementalTrainer])
def cls(request):
    return request.param


def numbered(topics, per_topic=30, seed=0):
    rows = tiny.tokenized(tiny.rows(topics, per_topic, seed))
    return Dataset.from_dict(rows[:] | {"label": [ALL.index(name) for name in rows["label"]]})


def fresh(kind="bert", **settings):
    return tiny.classifier(kind, id2label=dict(enumerate(FIRST)), **settings)


def grown(folder):
    return tiny.load(folder, id2label=dict(enumerate(ALL)), ignore_mismatched_sizes=True)


def overlapping(count, seed, rare_share):
    """A text has `level` telling words of six. Label 1 has more of them on average, and so the labels overlap."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        label = int(chance.random() < rare_share)
        words = [
            chance.choice(tiny.WORDS["boat" if chance.random() < 0.35 + 0.3 * label else "apple"]) for _ in range(6)
        ]
        rows.append({**tiny.tokenizer()(" ".join(words)), "label": label})
    return Dataset.from_list(rows)


def weighted(cls, how, loss):
    """A trainer class, its arguments and a model class, of which one holds the `loss` of logits and labels."""

    class OwnLoss(cls):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            return (loss(outputs.logits, labels), outputs) if return_outputs else loss(outputs.logits, labels)

    class OwnStep(cls):
        def training_step(self, model, inputs, *_):
            labels = inputs.pop("labels")
            self.accelerator.backward(found := loss(model.train()(**inputs).logits, labels))
            return found.detach()

    class OwnModel(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels=None):
            outputs = super().forward(input_ids, attention_mask)
            return (
                outputs if labels is None else type(outputs)(loss=loss(outputs.logits, labels), logits=outputs.logits)
            )

    function = {"compute_loss_func": lambda outputs, labels, **_: loss(outputs.logits, labels)}
    trainer = {"compute_loss": OwnLoss, "training_step": OwnStep}.get(how, cls)
    model = OwnModel if how == "forward" else transformers.BertForSequenceClassification
    return trainer, function if how == "compute_loss_func" else {}, model


@pytest.mark.parametrize("how", ["compute_loss_func", "compute_loss", "training_step", "forward"])
@pytest.mark.slow
def test_class_weights_set_a_rare_labels_recall(make_trainer, cls, how):
    recalls = []
    for weight in (1.0, 9.0, 50.0):
        weights = torch.tensor([1.0, weight])
        kind, options, model_class = weighted(cls, how, lambda x, y, w=weights: functional.cross_entropy(x, y, w))
        torch.manual_seed(0)
        model, args = model_class(tiny.config()), {"per_device_train_batch_size": 64, "num_train_epochs": 4}
        trainer = make_trainer(model, overlapping(1000, 0, 0.1), cls=kind, trainer_kwargs=options, **args)
        trainer.train()
        recalls.append(trainer.predict(overlapping(300, 1, 1.0)).predictions.argmax(1).mean())
    # The optimum is 0.65 to 0.88 at a weight of 9, and 0.98 at 50. Without one, an aligned head favours rare labels.
    assert 0.65 < recalls[1] < 0.9 and recalls[2] > 0.93 and recalls[0] < recalls[1] - 0.2


def test_label_smoothing_bounds_the_confidence(make_trainer, cls):
    make_trainer(model := fresh(), numbered(FIRST), cls=cls, label_smoothing_factor=0.3, num_train_epochs=8).train()
    assert tiny.logits(model, tiny.rows(FIRST, seed=1)).softmax(1).amax(1).mean() == pytest.approx(0.8, abs=0.05)


def test_a_quantile_loss_moves_a_regression(make_trainer, cls):
    def pinball(outputs, labels, **_):
        errors = labels - outputs.logits[:, 0]
        return torch.maximum(0.9 * errors, -0.1 * errors).mean()

    def rows(seed):
        found, noise = numbered(FIRST, 150, seed), random.Random(seed)
        return Dataset.from_dict(found[:] | {"label": [label + noise.gauss(0, 1) for label in found["label"]]})

    options = {"compute_loss_func": pinball}
    trainer = make_trainer(tiny.classifier(num_labels=1), rows(0), cls=cls, trainer_kwargs=options, num_train_epochs=4)
    trainer.train()
    output = trainer.predict(rows(1))
    assert (output.predictions.flatten() > output.label_ids).mean() == pytest.approx(0.9, abs=0.07)


def test_positive_weights_set_a_multi_label_models_recall(make_trainer, cls):
    def rows(*arguments):
        found = overlapping(*arguments)
        return Dataset.from_dict(found[:] | {"label": [[float(label), 1.0] for label in found["label"]]})

    recalls = []
    for weight in (1.0, 30.0):
        loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([weight, 1.0]))
        options = {"compute_loss_func": lambda outputs, labels, loss=loss, **_: loss(outputs.logits, labels)}
        model, args = tiny.classifier(problem_type="multi_label_classification"), {"per_device_train_batch_size": 64}
        trainer = make_trainer(model, rows(1000, 0, 0.1), cls=cls, trainer_kwargs=options, num_train_epochs=4, **args)
        trainer.train()
        recalls.append((trainer.predict(rows(300, 1, 1.0)).predictions[:, 0] > 0).mean())
    assert recalls[0] < 0.4 and recalls[1] > 0.8


def test_a_teachers_loss_trains_and_the_head_is_said_to_go_without(make_trainer, cls, stock_model, caplog):
    teacher = tiny.load(stock_model).requires_grad_(False)
    kind = type(
        "Student",
        (cls,),
        {
            "compute_loss": lambda _, model, inputs, **__: functional.cross_entropy(
                model(**inputs).logits, teacher(**inputs).logits.softmax(1)
            )
        },
    )
    make_trainer(model := fresh(), numbered(FIRST), cls=kind, num_train_epochs=6).train()
    assert tiny.accuracy(model, FIRST) > 0.9
    assert ("final head is fitted with the plain one" in caplog.text) == (cls is IncrementalTrainer)


def twice(self, model, inputs, items):
    return (self.compute_loss(model, dict(inputs)) + self.compute_loss(model, dict(inputs))) / 2


def in_parts(self, model, inputs, items):
    labels = inputs.pop("labels")
    return functional.cross_entropy(model.classifier(model.bert(**inputs).pooler_output), labels)


LOSSES = {
    "compute_loss twice": twice,
    "return_outputs": lambda self, model, inputs, items: self.compute_loss(model, inputs, return_outputs=True)[0],
    "the model directly": lambda self, model, inputs, items: model(**inputs).loss,
    "a tuple": lambda self, model, inputs, items: model(**inputs, return_dict=False)[0],
    "the model's parts": in_parts,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_training_step_of_ones_own_gives_the_stock_steps_weights(make_trainer, cls, first_task, loss):
    class OwnStep(cls):
        def training_step(self, model, inputs, items=None):
            self.accelerator.backward(found := LOSSES[loss](self, model.train(), inputs, items))
            return found.detach()

    config = {"protect": "ewc", "ewc_lambda": 10} if cls is IncrementalTrainer else None
    models = []
    for kind in (cls, OwnStep):
        torch.manual_seed(0)
        models.append(
            tiny.load(first_task, id2label=dict(enumerate(ALL)), ignore_mismatched_sizes=True, **hard.NO_DROPOUT)
        )
        make_trainer(models[-1], numbered(SECOND), config, kind, optim="sgd", learning_rate=0.05).train()
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=2e-4, rtol=0)
    assert not tiny.same_weights(tiny.weights(models[0].bert), tiny.weights(tiny.load(first_task).bert))


def test_what_cannot_be_honoured_is_refused_by_name(make_trainer, first_task):
    class Doubling(IncrementalTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**{key: torch.cat([value, value]) for key, value in inputs.items()}).loss

    class Sampling(IncrementalTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.WeightedRandomSampler([1.0] * 60, 60)

    for kind, name in ((Doubling, "`compute_loss`"), (Sampling, "`_get_train_sampler`")):
        with pytest.raises(IncrementalError, match=name):
            make_trainer(model := tiny.load(first_task), tiny.rows(SECOND), cls=kind).train()
        assert tiny.same_weights(tiny.weights(model), tiny.weights(tiny.load(first_task)))


class Tracker(TrainerCallback):
    """As MLflow's, it takes metrics only while its run is open. As W&B's, it saves the model at the end."""

    def __init__(self, folder):
        self.folder, self.is_open, self.logged = folder, False, {}

    def on_train_begin(self, *_, **__):
        self.is_open = True

    def on_log(self, args, state, control, logs, **_):
        assert self.is_open
        self.logged |= logs

    def on_train_end(self, args, state, control, model, **_):
        self.is_open = False
        model.save_pretrained(self.folder)


@pytest.mark.parametrize("ssfn", [False, True])
def test_a_tracker_gets_the_final_model_and_all_metrics(make_trainer, cls, first_task, tmp_path, ssfn):
    model = attach_ssfn_head(fresh().bert, width=32) if ssfn and cls is IncrementalTrainer else grown(first_task)
    options = {"callbacks": [tracker := Tracker(tmp_path / "tracked")], "eval_dataset": numbered(ALL, seed=1)}
    metrics = make_trainer(model, numbered(SECOND), cls=cls, trainer_kwargs=options).train().metrics
    assert metrics.items() <= tracker.logged.items()
    assert ("new_accuracy" in metrics) == (cls is IncrementalTrainer)
    assert tiny.same_weights(tiny.weights(tiny.load(tmp_path / "tracked")), tiny.weights(model))


def test_a_callback_may_swap_the_weights_at_the_end(make_trainer, cls, tmp_path):
    class Shrink(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            model.bert.pooler.dense.weight.data *= 0.9

    trainer = make_trainer(fresh(), numbered(FIRST), cls=cls, trainer_kwargs={"callbacks": [Shrink]}, max_steps=30)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert tiny.accuracy(model := tiny.load(tmp_path / "saved"), FIRST) > 0.9
    assert len(make_trainer(model, None).history) == (cls is IncrementalTrainer)


@pytest.mark.parametrize("head_rows", [40, 8192])
@pytest.mark.parametrize("problem", ["single_label_classification", "regression"])
def test_the_best_metric_is_the_saved_models(make_trainer, cls, tmp_path, monkeypatch, problem, head_rows):
    monkeypatch.setattr(context, "HEAD_ROWS", head_rows)

    def rows(*arguments):
        found = overlapping(*arguments)
        return found.cast_column("label", found.features["label"].__class__("float32")) if "reg" in problem else found

    model = tiny.classifier(problem_type=problem, num_labels=1 if "reg" in problem else 2)
    options = {"eval_dataset": rows(64, 1, 0.5), "callbacks": [EarlyStoppingCallback(2)]}
    args = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "num_train_epochs": 12}
    trainer = make_trainer(model, rows(100, 0, 0.5), cls=cls, trainer_kwargs=options, **args)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    saved = make_trainer(tiny.load(tmp_path / "saved"), None, cls=Trainer).evaluate(options["eval_dataset"])
    assert saved["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-3)
    assert trainer.state.best_global_step < trainer.state.global_step


def test_evaluating_on_the_way_changes_no_weight(make_trainer, cls, first_task):
    models = []
    for strategy in ("no", "steps"):
        torch.manual_seed(0)
        models.append(
            tiny.load(first_task, id2label=dict(enumerate(ALL)), ignore_mismatched_sizes=True, **hard.NO_DROPOUT)
        )
        options = {"eval_dataset": numbered(ALL, 5, seed=1)}
        args = {"eval_strategy": strategy, "eval_steps": 2, "eval_on_start": strategy != "no", "num_train_epochs": 1}
        make_trainer(
            models[-1], numbered(SECOND), cls=cls, trainer_kwargs=options, train_sampling_strategy="sequential", **args
        ).train()
    assert tiny.same_weights(*map(tiny.weights, models))


def test_the_training_loader_can_be_asked_for_before_training(make_trainer, cls, first_task):
    model = grown(first_task) if cls is Trainer else tiny.load(first_task)
    trainer = make_trainer(model, numbered(SECOND) if cls is Trainer else tiny.rows(SECOND), cls=cls)
    batches = list(trainer.get_train_dataloader())
    assert set(torch.cat([batch["labels"] for batch in batches]).tolist()) == set(range(3 * (cls is Trainer), 5))
    assert all(model(**batch).loss.isfinite() for batch in batches)
    assert trainer.train().global_step == 2 * len(batches)
    assert cls is Trainer or trainer.history[-1]["labels_added"] == SECOND


@pytest.mark.parametrize("sizes", [(1, 8), (4, 2), (2, 5)])
@pytest.mark.parametrize("kind", ["classifier", "causal-lm"])
def test_no_pass_is_larger_than_the_batch_sizes(make_trainer, cls, stock_model, kind, sizes):
    if kind == "classifier":
        model, rows, options = grown(stock_model), numbered(SECOND, 6), {}
        options |= {} if cls is Trainer else {"unlabeled_dataset": tiny.rows(FIRST, 8)["text"]}
    else:
        model, ids = language_model("llama"), tokenizer()(texts(SECOND, count=6)["text"][:])["input_ids"]
        torch.nn.init.normal_(model.model.norm.weight, 1, 0.1)
        rows = Dataset.from_dict({"input_ids": ids, "labels": ids})
        options = {"processing_class": tokenizer(), "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    seen, args = [], dict(zip(("per_device_train_batch_size", "per_device_eval_batch_size"), sizes, strict=True))
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(len(output)))
    trainer = make_trainer(model, rows, cls=cls, trainer_kwargs=options, num_train_epochs=1, **args)
    trainer.train()
    # An evaluation size that was left at its default says nothing about the memory.
    assert max(seen) <= (1 if sizes[0] == 1 else max(sizes))
    seen.clear()
    trainer.evaluate(rows)
    assert max(seen) == sizes[1]


def test_weights_saved_in_float16_are_trained_in_float32(make_trainer, tmp_path):
    fresh().half().save_pretrained(tmp_path / "half")
    half, full = tiny.load(tmp_path / "half"), tiny.load(tmp_path / "half", dtype=torch.float32)
    assert half.dtype == torch.float16
    for model in (half, full):
        make_trainer(model, numbered(FIRST)).train()
    assert tiny.same_weights(tiny.weights(half), tiny.weights(full))


def test_a_decoders_pad_token_may_be_in_the_tokenizer_alone(make_trainer, cls):
    make_trainer(model := fresh("llama", pad_token_id=None), numbered(FIRST), cls=cls, num_train_epochs=6).train()
    assert tiny.accuracy(model, FIRST) > 0.9


class Averaging(torch.optim.SGD):
    """As a schedule-free optimizer, it has other weights for training than for use."""

    is_training = False

    def _shift(self, is_training):
        if is_training != self.is_training:
            self.is_training = is_training
            for parameter in self.param_groups[0]["params"]:
                parameter.data += 0.01 if is_training else -0.01

    def train(self):
        self._shift(True)

    def eval(self):
        self._shift(False)


@pytest.mark.parametrize("best", [False, True])
def test_a_schedule_free_optimizer_leaves_a_model_that_can_be_saved(make_trainer, cls, tmp_path, best):
    model, rows = fresh(), numbered(FIRST)
    options = {"optimizers": (Averaging(model.parameters(), 0.1), None), "eval_dataset": numbered(FIRST, seed=1)}
    args = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True} if best else {}
    trainer = make_trainer(model, rows, cls=cls, trainer_kwargs=options, num_train_epochs=8, **args)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model(tmp_path / "saved")
    assert make_trainer(tiny.load(tmp_path / "saved"), None).evaluate(options["eval_dataset"])[
        "eval_loss"
    ] == pytest.approx(loss, rel=0.2)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_a_frozen_adapter_is_refused(make_trainer, task, checkpointing):
    base, rows = (language_model("llama"), texts(FIRST)) if task == "CAUSAL_LM" else (fresh(), numbered(FIRST))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, inference_mode=True))
    trainer = make_trainer(model, rows, **{tiny.CHECKPOINTING: checkpointing})
    with pytest.raises(IncrementalError, match="is_trainable=True"):
        trainer.train()
    assert not trainer.history


@pytest.mark.parametrize("kind", ["bert", "bart", "llama"])
def test_all_dropout_is_off_for_an_aligned_head(make_trainer, kind):
    rates = {"bert": {}, "bart": {"dropout": 0.3, "attention_dropout": 0.3}, "llama": {"attention_dropout": 0.3}}[kind]
    start, models = fresh(kind, **rates), []
    for seed in (1, 2):
        reseed = type(
            "Reseed", (TrainerCallback,), {"on_step_begin": lambda *_, s=seed, **__: torch.manual_seed(s) and None}
        )
        models.append(copy.deepcopy(start))
        make_trainer(models[-1], numbered(FIRST), trainer_kwargs={"callbacks": [reseed]}, max_steps=3).train()
    assert tiny.same_weights(*map(tiny.weights, models))
    assert not torch.equal(*(models[0].train()(input_ids=torch.tensor([[2, 10, 11, 3]])).logits for _ in range(2)))


def test_a_task_leaves_the_trainers_methods_alone(make_trainer, first_task):
    own = set()

    class Looking(TrainerCallback):
        def on_step_end(self, *_, **__):
            own.update(name for name in vars(trainer) if callable(getattr(Trainer, name, None)))

        on_prediction_step = on_step_end

    options = {"callbacks": [Looking], "eval_dataset": tiny.rows(SECOND, seed=1)}
    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND), trainer_kwargs=options, eval_strategy="epoch")
    trainer.train()
    assert trainer.state.global_step and not own
