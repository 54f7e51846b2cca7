import random
from contextlib import nullcontext
from itertools import product
from string import ascii_lowercase

import pytest
import torch
from datasets import Dataset
from transformers import BertTokenizer

from hf_incremental.protect.veto import Veto
from hf_incremental.replay.counter_examples import Scrambler, word_scores, word_shares
from tests import tiny

WORDS = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)][:1200]
TOPIC = WORDS[600:620]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", ".", "a", *WORDS]
TOKENIZER = BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)})


def texts(words, count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(words, k=5) + chance.choices(WORDS[:5], k=2)) for _ in range(count)]


def ids(rows):
    return TOKENIZER(rows, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def answers(model, rows):
    return model.eval()(**TOKENIZER(rows, return_tensors="pt")).logits.argmax(1)


def test_shares_fall_with_rank_and_leave_out_reserved_tokens():
    shares = word_shares(TOKENIZER, len(TOKENS) + 2)
    assert shares.sum() == pytest.approx(1, abs=1e-4)
    assert not shares[:6].any()
    assert not shares[-2:].any()
    assert (shares[8:-2].diff() < 0).all()


def test_without_vectors_a_score_is_the_smoothed_ratio_of_counts():
    scores = word_scores([[0, 0, 1], [0]], torch.tensor([0.25, 0.25, 0.5]), torch.zeros(3, 2))
    assert scores.exp().tolist() == pytest.approx([4 / 2, 2 / 2, 1 / 3], abs=1e-3)


def test_counter_examples_lack_the_words_that_examples_keep():
    scrambler = Scrambler(ids(texts(TOPIC, 20, 0)), word_shares(TOKENIZER, len(TOKENS)), torch.ones(2, len(TOKENS)), 0)

    def topical(make):
        return sum(TOKENS[token] in TOPIC for _ in range(100) for token in make()) / 100

    assert topical(scrambler.example) > 4
    assert topical(scrambler.counter_example) < 1


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_label_that_took_every_text_keeps_only_its_own(kind):
    model = tiny.classifier(kind, vocab_size=len(TOKENS), num_labels=3, max_position_embeddings=40)
    veto = Veto(model, TOKENIZER, torch.arange(2), 0, nullcontext)
    others = texts(WORDS[:500], 100, 1)
    if kind == "bert":
        model.classifier.bias.data[2] = 2
        assert (answers(model, others) == 2).all()
    veto.teach(ids(texts(TOPIC, 60, 0)), torch.tensor([False, False, True]))
    assert (answers(model, others) == 2).float().mean() < 0.1
    assert (answers(model, texts(TOPIC, 100, 2)) == 2).float().mean() > 0.8


def test_a_stock_classifier_gets_the_veto_in_each_task(make_trainer):
    model = tiny.classifier(vocab_size=len(TOKENS), id2label={0: "no", 1: "yes"}, max_position_embeddings=40)
    model.classifier.bias.data += 0.01
    for label, words in enumerate([TOPIC, WORDS[700:720]], 2):
        table = model.get_input_embeddings().weight.clone()
        rows = Dataset.from_dict({"text": texts(words, 60, 0), "label": [f"topic {label}"] * 60})
        make_trainer(
            model, rows, trainer_kwargs={"processing_class": TOKENIZER}, num_train_epochs=1, learning_rate=0.0
        ).train()
        assert not torch.equal(table, model.get_input_embeddings().weight)
        assert (answers(model, texts(words, 100, 2)) == label).float().mean() > 0.8
        assert (answers(model, texts(WORDS[:500], 100, 1)) < 2).float().mean() > 0.8
