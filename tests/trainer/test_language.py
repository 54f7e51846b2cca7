"""Language models, also under the mixin, LoRA and streams."""

import copy

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from hf_incremental import DataError, IncrementalConfig, IncrementalTrainerMixin, compute_fisher
from hf_incremental.checkpoint.locate import attached
from hf_incremental.tasks import task_type
from tests import tiny
from tests.conftest import _trainer
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import metrics_of

AUTO = {
    "gpt2": transformers.AutoModelForCausalLM,
    "llama": transformers.AutoModelForCausalLM,
    "bert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}


def tokenizer():
    return tiny.tokenizer(mask_token="[UNK]", bos_token="[CLS]", eos_token="[SEP]")


def language_model(kind, **kwargs):
    torch.manual_seed(0)
    return AUTO[kind].from_config(tiny.config(kind, **{"bos_token_id": 2, "eos_token_id": 3} | kwargs))


def texts(topics, seed=0, count=40):
    """The label is the target of a sequence-to-sequence model."""
    rows = tiny.rows(topics, count, seed)
    return rows.map(lambda row: {"label": " ".join(tiny.WORDS[row["label"]])})


def loss(model, topics):
    return metrics_of(model, texts(topics, seed=9), tokenizer())["loss"]


@pytest.fixture
def train(make_trainer):
    def run(model, rows, config=None, cls=None, **args):
        options, kinds = {"processing_class": tokenizer()}, {"cls": cls} if cls else {}
        if cls is Trainer:
            rows, options["data_collator"] = task_type(model).tokenized(rows, tokenizer())
        trainer = make_trainer(model, rows, config, trainer_kwargs=options, **kinds, **{"num_train_epochs": 6} | args)
        trainer.train()
        return trainer

    return run


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5"])
def test_less_is_forgotten_than_under_the_stock_trainer(train, tmp_path, kind, has_state):
    first = language_model(kind)
    train(first, texts(FIRST), cls=None if has_state else Trainer, num_train_epochs=12).save_model(tmp_path / "first")
    ours, stock = (AUTO[kind].from_pretrained(tmp_path / "first") for _ in range(2))
    train(ours, texts(SECOND))
    train(stock, texts(SECOND), cls=Trainer)
    assert loss(ours, FIRST) - loss(first, FIRST) < 0.6 * (loss(stock, FIRST) - loss(first, FIRST))
    assert loss(first, SECOND) - loss(ours, SECOND) > 0.4 * (loss(first, SECOND) - loss(stock, SECOND))


@pytest.mark.parametrize("kind", ["gpt2", "t5", "classifier"])
def test_data_loader_workers_change_nothing(train, first_task, kind):
    models = [tiny.load(first_task) if kind == "classifier" else language_model(kind) for _ in range(2)]
    rows = tiny.rows(SECOND, 6) if kind == "classifier" else texts(SECOND, count=6)
    trainers = [train(one, rows, num_train_epochs=1, dataloader_num_workers=n) for n, one in enumerate(models)]
    assert trainers[1].evaluate(rows)["eval_loss"] == pytest.approx(trainers[0].evaluate(rows)["eval_loss"], rel=1e-3)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("language"), {"processing_class": tokenizer()}
    model = language_model("llama")
    trainer = _trainer(folder, model, texts(FIRST), trainer_kwargs=options, num_train_epochs=10)
    trainer.train()
    trainer.save_model()
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_the_budget_is_shared_by_the_tasks(train, learned):
    model = load(learned)
    train(model, texts(SECOND), {"replay_rows": 40}, num_train_epochs=1)
    train(model, texts(tiny.THIRD), num_train_epochs=1)
    stored = attached(model).replay
    assert [stored["task"][:].count(task) for task in (1, 2, 3)] == [13, 13, 13]
    assert 0 < sum(stored["held_out"]) <= 6


def test_rows_set_aside_are_never_trained_on(train, learned):
    model, trained = load(learned), set()

    def note(module, args, kwargs):
        if module.training:
            trained.update(tuple(ids[ids != 0].tolist()) for ids in kwargs["input_ids"])

    model.register_forward_pre_hook(note, with_kwargs=True)
    train(model, texts(SECOND))
    stored = attached(model).replay
    held = {tuple(row["input_ids"]) for row in stored if row["held_out"]}
    assert {row["task"] for row in stored if row["held_out"]} == {1, 2}
    assert not held & trained
    assert any(tuple(row["input_ids"]) in trained for row in stored if row["task"] == 1)


def test_without_stored_rows_the_model_replays_its_own(train, learned):
    models = [load(learned), load(learned)]
    for model, count in zip(models, (None, 0), strict=True):
        train(model, texts(SECOND), {"replay": "none", "protect": "none", "generated_rows": count})
    assert attached(models[0]).replay is None
    assert loss(models[0], FIRST) < loss(models[1], FIRST) - 0.3


def test_accumulation_equals_one_large_batch(train, learned):
    large, small = load(learned), load(learned)
    common = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1}
    train(large, texts(SECOND), {"alpha": 0.1, "shutoff_share": 0.5}, per_device_train_batch_size=16, **common)
    train(
        small,
        texts(SECOND),
        {"alpha": 0.1, "shutoff_share": 0.5},
        per_device_train_batch_size=2,
        gradient_accumulation_steps=8,
        **common,
    )
    torch.testing.assert_close(small.state_dict(), large.state_dict(), atol=2e-4, rtol=0)


def test_resuming_restores_alpha_and_the_replay_order(train, make_trainer, learned, tmp_path):
    whole, resumed = load(learned), load(learned)
    args = {"save_strategy": "steps", "save_steps": 17, "num_train_epochs": 6}
    record = train(whole, texts(SECOND), **args).history[-1]
    trainer = make_trainer(resumed, texts(SECOND), trainer_kwargs={"processing_class": tokenizer()}, **args)
    trainer.train(str(tmp_path / "run" / "checkpoint-17"))
    assert record["shutoff"]["alpha"] != pytest.approx(0.01)
    assert trainer.history[-1] == record
    assert tiny.same_weights(tiny.weights(whole), tiny.weights(resumed))


def test_a_stated_limit_steers_the_protection_and_is_reported(train, learned):
    records = [train(load(learned), texts(SECOND), {"max_forgetting": limit}).history[-1] for limit in (1e-4, 5.0)]
    tight, loose = (record["forgetting"] for record in records)
    assert tight["measured"] < loose["measured"] / 2
    assert loose["held"] is True
    assert tight["held"] is (tight["measured"] <= 1e-4)
    assert records[0]["shutoff"]["alpha"] > 0.01 > records[1]["shutoff"]["alpha"]
    assert records[0]["shutoff"]["share"] > 0.5 > records[1]["shutoff"]["share"]


def test_an_endless_stream(make_trainer, learned):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield from (
                    {"input_ids": ids, "labels": ids} for ids in tokenizer()(texts(SECOND)["text"][:])["input_ids"]
                )

    model = load(learned)
    options = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    make_trainer(model, Endless(), trainer_kwargs=options, max_steps=20).train()
    assert attached(model).tasks[-1]["rows"] == 20 * 16
    assert loss(model, SECOND) < loss(load(learned), SECOND) - 1


def test_a_stream_of_raw_texts(train, learned):
    model = load(learned)
    train(model, texts(SECOND).to_iterable_dataset(), max_steps=20)
    assert loss(model, SECOND) < loss(load(learned), SECOND) - 1


def test_lora_has_state_only_for_its_own_weights(train, learned, tmp_path):
    model = peft.get_peft_model(load(learned), peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    stock = copy.deepcopy(model)
    train(model, texts(SECOND), learning_rate=1e-2, bf16=True, **{tiny.CHECKPOINTING: True}).save_model(tmp_path / "a")
    train(stock, texts(SECOND), cls=Trainer, learning_rate=1e-2)
    assert loss(model, FIRST) < loss(stock, FIRST) - 0.2
    assert {"lora_" in name for name in attached(model).importance} == {True}
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a", is_trainable=True)
    assert len(train(again, texts(tiny.THIRD), num_train_epochs=1).history) == 3


@pytest.mark.parametrize("packing", [False, True])
def test_the_mixin_with_sft_trainer(learned, tmp_path, packing):
    class IncrementalSFT(IncrementalTrainerMixin, trl.SFTTrainer):
        pass

    args = {"use_cpu": True, "bf16": packing, "learning_rate": 3e-3, "max_steps": 25, "save_strategy": "no"}
    args = trl.SFTConfig(str(tmp_path), packing=packing, max_length=24, disable_tqdm=True, **args)
    ours, stock, rows = load(learned), load(learned), texts(SECOND).remove_columns("label")
    for kind, model in ((IncrementalSFT, ours), (trl.SFTTrainer, stock)):
        trainer = kind(model=model, args=args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer())
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < 3.5
    assert loss(ours, FIRST) < loss(stock, FIRST) - 0.2
    assert loss(ours, SECOND) < loss(load(learned), SECOND) - 1
    assert max(len(row["input_ids"]) for row in attached(ours).replay) < 13
    assert attached(ours).importance["lm_head.weight"].any()


def test_the_mixin_with_seq2seq_trainer(tmp_path):
    class IncrementalSeq2Seq(IncrementalTrainerMixin, Seq2SeqTrainer):
        pass

    model = language_model("t5")
    args = {"use_cpu": True, "learning_rate": 1e-2, "num_train_epochs": 6, "save_strategy": "no", "disable_tqdm": True}
    args = Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, generation_max_length=7, **args)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    trainer = IncrementalSeq2Seq(model, args, collator, processing_class=tokenizer(), incremental=IncrementalConfig())

    def encoded(rows):
        return Dataset.from_dict(dict(tokenizer()(rows["text"][:], text_target=rows["label"][:])))

    for topics in (FIRST, SECOND):
        trainer.train_dataset = encoded(texts(topics))
        trainer.train()
    test = texts(FIRST + SECOND, 9, 4)
    answers = tokenizer().batch_decode(trainer.predict(encoded(test)).predictions.clip(0), skip_special_tokens=True)
    assert sum(ours == label for ours, label in zip(answers, test["label"], strict=True)) >= 16


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_compute_fisher_equals_a_loop_over_the_models_own_loss(kind):
    model, rows = language_model(kind).eval(), texts(FIRST, count=2)
    found = compute_fisher(model, rows, tokenizer(), batch_size=4)
    expected = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    for row in rows:
        ids, target = (tokenizer()(row[column], return_tensors="pt")["input_ids"] for column in ("text", "label"))
        model.zero_grad()
        model(input_ids=ids, labels=target if kind == "t5" else ids).loss.backward()
        for name, parameter in model.named_parameters():
            expected[name] += parameter.grad.square() / len(rows)
    for name, values in expected.items():
        assert (found[name] - values).norm() <= 1e-4 * values.norm()


def test_rows_without_labels_are_refused_before_training(make_trainer, learned):
    rows = tiny.tokenized(texts(SECOND)).remove_columns("label")
    with pytest.raises(DataError, match="without `labels`"):
        make_trainer(load(learned), rows).train()


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_raw_rows_are_evaluated_during_training_and_leave_no_files(make_trainer, tmp_path, kind):
    texts(FIRST).save_to_disk(tmp_path / "rows")
    rows, files = Dataset.load_from_disk(tmp_path / "rows"), set((tmp_path / "rows").iterdir())
    options = {"processing_class": tokenizer(), "eval_dataset": rows}
    trainer = make_trainer(
        language_model(kind), rows, trainer_kwargs=options, eval_strategy="epoch", label_smoothing_factor=0.1
    )
    trainer.train()
    first, second = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert second < first
    assert set((tmp_path / "rows").iterdir()) == files


def test_rows_set_aside_from_a_shuffled_stream_stay_aside(train, learned):
    model, trained = load(learned), set()
    model.register_forward_pre_hook(
        lambda module, args, kwargs: trained.update(
            tuple(ids[ids != 0].tolist()) for ids in kwargs["input_ids"] if module.training
        ),
        with_kwargs=True,
    )
    record = train(model, texts(SECOND).to_iterable_dataset().shuffle(0), max_steps=15).history[-1]
    assert (record["rows"], record["rows_set_aside"]) == (80, 4)
    assert not trained & {tuple(row["input_ids"]) for row in attached(model).replay if row["held_out"]}


def test_other_targets_make_another_task(train):
    tasks = (texts(FIRST), texts(FIRST).map(lambda row: {"label": "druma"}))
    assert len({train(language_model("t5"), rows, max_steps=1).history[-1]["digest"] for rows in tasks}) == 2
