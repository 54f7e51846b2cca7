"""A chat model learns a task, and keeps what its template offers."""

import copy

import peft
import pytest
import transformers
import trl
from datasets import Dataset

from hf_incremental import DataError, IncrementalError, IncrementalTrainerMixin
from hf_incremental.checkpoint.locate import attached
from hf_incremental.strategies.pseudo_rehearsal import conversations
from hf_incremental.strategies.pseudo_rehearsal.territory import Territory
from tests import tiny
from tests.chat import tiny_chat
from tests.chat.tiny_chat import MODES, NEW, NEWER, dataset, load, score

UNPROTECTED = {"generated_rows": 0}


@pytest.fixture
def train(make_trainer, chat_model):
    def run(rows=None, config=None, model=None, unlabeled=None, **args):
        options = {"processing_class": tiny_chat.tokenizer(), "unlabeled_dataset": unlabeled}
        args = {"per_device_train_batch_size": 8, "num_train_epochs": 3, "learning_rate": 5e-3} | args
        trainer = make_trainer(model or load(chat_model), rows or dataset(), config, trainer_kwargs=options, **args)
        trainer.metrics = trainer.train().metrics
        return trainer

    return run


def new_task(model, mode="plain"):
    return score(model, mode, NEW, "intent {0}")


def test_the_default_keeps_every_mode_and_says_so(train):
    plain, ours = train(config=UNPROTECTED), train()
    assert new_task(plain.model) == new_task(ours.model) == 1
    for mode in ("plain", "tools", "tool result", "thinking"):
        assert score(plain.model, mode) < 0.3 and score(ours.model, mode) > 0.9, mode
    assert plain.metrics["forgotten_in_task"] > 0.8 and ours.metrics["forgotten_in_task"] < 0.1
    drift = plain.history[-1]["drift"]
    assert {"facts", "tools", "thinking switch"} <= drift["kinds"].keys()
    assert all("hello" in one["before"] and "hello" not in one["after"] for one in drift["worst"])


@pytest.mark.parametrize("mode", ["tools", "system"])
def test_a_mode_is_lost_without_its_own_conversations(train, monkeypatch, mode):
    rows = dataset(system="pirate") if mode == "system" else dataset().map(lambda _: {"tools": tiny_chat.TOOLS})
    ours = train(rows).model
    monkeypatch.setattr(conversations, "ODDS", conversations.ODDS | {"own system": 0, "tools": 0})
    without = train(rows).model
    assert new_task(ours, mode) == new_task(without, mode) == 1
    assert score(ours, mode) > 0.9 and score(without, mode) < 0.3 and score(ours) > 0.9


def test_the_answer_after_long_reasoning_is_replayed(train, monkeypatch):
    monkeypatch.setattr(conversations, "SHORT_REPLY", 1)
    monkeypatch.setattr(conversations, "LONG_SHARE", 0)
    replay = None
    original = conversations.conversations

    def spy(*args):
        nonlocal replay
        return (replay := original(*args))

    monkeypatch.setattr(conversations, "conversations", spy)
    train(max_steps=10)
    texts = [tiny_chat.tokenizer().decode(one.tokens) for one in replay]
    assert all("</think>" in text for text in texts if "<think>" in text) and "</think> about" in " ".join(texts)


def test_tasks_in_a_row_keep_each_other_and_store_no_generated_rows(train, tmp_path):
    train().save_model(tmp_path / "one")
    assert set(attached(train(max_steps=1).model).replay["task"]) == {1}
    second = dataset(NEWER, "story {0}")
    ours, forgetful = (train(second, config, load(tmp_path / "one")) for config in (None, {"replay": "none"}))
    assert new_task(ours.model) == score(ours.model, topics=NEWER, reply="story {0}") == 1 and score(ours.model) > 0.9
    assert new_task(forgetful.model) < 0.5
    assert "worst" not in ours.history[0]["drift"] and "worst" in ours.history[1]["drift"]


def test_unlabelled_requests_keep_what_the_model_would_not_think_of(train, tmp_path):
    """Its first task taught it answers, but not to ask for them."""
    train(config={"replay": "none"}).save_model(tmp_path / "one")
    second, traffic = dataset(NEWER, "story {0}"), [{"text": row["messages"][0]["content"]} for row in dataset()]
    # Some of the traffic belongs to the new task, whose old answers must not be held.
    traffic += [{"text": row["messages"][0]["content"]} for row in second.select(range(40))]
    ours = train(second, model=load(tmp_path / "one"), unlabeled=Dataset.from_list(traffic)).model
    assert new_task(ours) == score(ours, topics=NEWER, reply="story {0}") == 1
    assert new_task(train(second, model=load(tmp_path / "one")).model) < 0.5


def test_unlabelled_inputs_are_refused_where_they_would_be_ignored(make_trainer):
    trainer = make_trainer(tiny.classifier(), tiny.rows(tiny.FIRST), trainer_kwargs={"unlabeled_dataset": ["a"]})
    with pytest.raises(IncrementalError, match="learned nothing yet"):
        trainer.train()


def test_lora(train, chat_model):
    def adapted():
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", modules_to_save=["lm_head"])
        return peft.get_peft_model(load(chat_model), config)

    plain, ours = (train(config=config, model=adapted(), learning_rate=2e-2).model for config in (UNPROTECTED, None))
    assert new_task(ours) == 1 and score(ours) > 0.9 and score(plain) < 0.3


def test_the_mixin_finds_the_system_prompt_in_sft_trainers_tokens(chat_model, tmp_path):
    class IncrementalSFTTrainer(IncrementalTrainerMixin, trl.SFTTrainer):
        pass

    rows = dataset(system="pirate").map(
        lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}, remove_columns="messages"
    )
    args = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, learning_rate=5e-3, save_strategy="no")
    trainer = IncrementalSFTTrainer(load(chat_model), args, train_dataset=rows, processing_class=tiny_chat.tokenizer())
    trainer.train()
    assert (
        new_task(trainer.model, "system") == 1 and min(score(trainer.model, mode) for mode in ("plain", "system")) > 0.9
    )


def test_shut_off_is_there_when_asked_for(train):
    assert "shutoff" not in train(max_steps=2).history[-1]
    trainer = train(config={"protect": "shutoff"})
    assert trainer.history[-1]["shutoff"]["share"] > 0 and new_task(trainer.model) == 1 and score(trainer.model) > 0.9


def test_a_limit_is_judged_by_the_drift_too(train):
    assert train(config={"max_forgetting": 0.2, "protect": "none"} | UNPROTECTED).metrics["forgetting_limit_held"] == 0


def test_a_base_model_with_a_template_is_free_to_learn_to_chat(train, chat_model):
    model = load(chat_model)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, logits.new_tensor([2]).long(), -30))
    assert "drift" not in train(model=model, max_steps=2).history[-1]


def test_the_length_limit_is_remembered(train, tmp_path, caplog):
    train(config={"max_length": 8}, max_steps=1).save_model(tmp_path / "one")
    trainer = train(dataset(NEWER, "story {0} story story"), model=load(tmp_path / "one"), max_steps=1)
    assert max(map(len, attached(trainer.model).replay["input_ids"])) == 8 and "cut at 8 tokens" in caplog.text
    with pytest.raises(DataError, match="No conversation reaches a reply within 4 tokens"):
        train(config={"max_length": 4})


def test_an_encoder_decoder_writes_instructions(make_trainer):
    words = tiny_chat.tokenizer(None)
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=len(words), eos_token_id=2, decoder_start_token_id=0, **sizes)

    def learn(model, rows, config=None, epochs=4):
        args = {"per_device_train_batch_size": 8, "learning_rate": 1e-2, "num_train_epochs": epochs}
        trainer = make_trainer(model, rows, config, trainer_kwargs={"processing_class": words}, **args)
        return trainer.train().metrics

    def greeter():
        transformers.set_seed(0)
        model = transformers.T5ForConditionalGeneration(copy.deepcopy(config))
        rows = [{"prompt": "<unk> " * (1 + n % 9), "completion": "hello hello <end>"} for n in range(64)]
        learn(model, Dataset.from_list(rows), {"replay": "none", "protect": "none"})
        return model

    rows = dataset(reply="intent {0} <end>")
    assert (
        learn(greeter(), rows, UNPROTECTED)["answers_changed"] > 0.9 > 0.1 > learn(greeter(), rows)["answers_changed"]
    )


def test_requests_like_the_new_ones_are_told_from_others():
    new = [[1, 2, 3, 4 + at % 5, 10 + at % 3] for at in range(30)]
    territory = Territory(new)
    assert new[0] in territory and [1, 2, 50, 51, 52] not in territory and [] not in territory
    assert [1, 2, 3] not in Territory([])


def test_the_tiny_model_starts_out_right(chat_model):
    assert all(score(load(chat_model), mode) == 1 for mode in MODES)


def test_unlabelled_requests_are_never_stored(train):
    trainer = train(config={"max_forgetting": 0.5}, unlabeled=["pirate found pirate"] * 50, max_steps=8)
    texts = tiny_chat.tokenizer().batch_decode((rows := attached(trainer.model).replay)["input_ids"][:])
    assert trainer.history[-1]["rows_unlabeled"]
    assert 0 in rows["task"] and not any("pirate found pirate" in text for text in texts)
