"""A tagger without a state keeps types that the new sentences never show."""

import copy
import random

import pytest
import torch
import transformers
from datasets import Dataset

from hf_incremental.checkpoint.locate import attached
from hf_incremental.strategies.pseudo_rehearsal.sentences import frame, whole_words
from tests import tiny
from tests.conftest import _trainer
from tests.tiny import FIRST, WORDS
from tests.trainer.test_task_types import metrics_of


def sentences(tags, seed=0, count=100):
    """Each has one of the words that `tags` has a tag for, and no other entity."""
    chance, tokens = random.Random(seed), []
    for _ in range(count):
        words = [chance.choice(list(tags)), *chance.choices(tiny.FILLERS, k=5)]
        tokens.append(chance.sample(words, len(words)))
    return Dataset.from_dict({"tokens": tokens, "label": [[tags.get(word, "O") for word in row] for row in tokens]})


def of(topics):
    return {word: f"B-{topic}" for topic in topics for word in WORDS[topic]}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config())
    rows = sentences(of(FIRST) | dict.fromkeys(of(["eagle"]), "O"), count=200)
    _trainer(tmp_path_factory.mktemp("tagger"), model, rows, num_train_epochs=5).train()
    (stateless := type(model)(copy.deepcopy(model.config))).load_state_dict(model.state_dict())
    stateless.config.incremental_state_id = None
    return stateless


@pytest.fixture
def learn(stock, make_trainer):
    def run(tags, config=None, unlabeled=None, **args):
        model, options = copy.deepcopy(stock), {"unlabeled_dataset": unlabeled}
        args = {"num_train_epochs": 6, "learning_rate": 2e-2} | args
        trainer = make_trainer(model, sentences(tags, 1), config, trainer_kwargs=options, **args)
        trainer.train()
        return trainer

    return run


def f1(trainer, tags):
    return metrics_of(trainer.model, sentences(tags, 9))["f1"]


def test_generated_sentences_keep_the_old_types_and_are_not_stored(learn):
    ours, plain = (learn(of(["eagle"]), config) for config in ({}, {"generated_rows": 0}))
    assert f1(ours, of(FIRST)) > max(0.95, f1(plain, of(FIRST)) + 0.1)
    assert f1(ours, of(["eagle"])) > 0.95
    assert set(attached(ours.model).replay["task"]) == {1}


def test_new_outputs_are_fitted_before_training(learn):
    ours, plain = (
        learn(of(["eagle"]), config, learning_rate=0.0, max_steps=1, per_device_train_batch_size=256)
        for config in ({}, {"realign_head": False})
    )
    assert f1(ours, of(["eagle"])) > f1(plain, of(["eagle"])) + 0.5
    assert f1(ours, of(FIRST)) == 1


def test_unlabelled_sentences_keep_the_old_types_and_measure_them(learn):
    """A fifth of them hold the new type."""
    traffic = sentences(of(FIRST), 2, 160).to_list() + sentences(of(["eagle"]), 3, 40).to_list()
    texts = Dataset.from_dict({"text": [" ".join(row["tokens"]) for row in traffic]})
    ours, plain = (learn(of(["eagle"]), {"generated_rows": 0}, given) for given in (texts, None))
    assert f1(ours, of(FIRST)) > max(0.95, f1(plain, of(FIRST)) + 0.1)
    assert f1(ours, of(["eagle"])) > 0.95
    assert ours.history[-1]["forgetting"]["measured"] < 0.05 and plain.history[-1]["forgetting"]["measured"] is None
    guessed = [row["label"] for row in attached(ours.model).replay if not row["task"]]
    assert guessed and all(tags[0] is None and tags[-1] is None for tags in guessed)


def test_unlabelled_sentences_do_not_hold_a_word_to_the_type_that_it_leaves(learn):
    taken, texts = {"applea": "B-brand"}, sentences(of(FIRST), 2, 200).remove_columns("label")
    ours = learn(taken, unlabeled=texts)
    assert ours.history[-1]["unlabeled_left_out"] >= len({tuple(row) for row in texts["tokens"] if "applea" in row})
    assert (
        f1(ours, taken) > 0.95 and f1(ours, {word: tag for word, tag in of(FIRST).items() if word not in taken}) > 0.95
    )


def test_rows_without_a_tokenizer_get_a_warning(stock, make_trainer, caplog):
    rows = Dataset.from_list(
        [{"input_ids": [2, 4 + at, 30, 3], "label": [None, "O", "B-fern", None]} for at in range(6)]
    )
    make_trainer(copy.deepcopy(stock), rows, trainer_kwargs={"processing_class": None}).train()
    assert "No sentences could be generated for 'apple', 'boat', 'cloud'" in caplog.text


def test_words_are_whole_and_in_the_script_of_the_task():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "tan", "##tan", "Bob", "мир", ","]
    tokenizer = transformers.BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)})
    assert tokenizer.convert_ids_to_tokens(whole_words(tokenizer, [[5, 6, 10]])) == ["a", "tan", "Bob"]
    assert frame(tokenizer) == ([2], [3])
