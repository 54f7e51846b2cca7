import random
from dataclasses import replace
from itertools import product
from string import ascii_lowercase

import pytest
import torch
from datasets import Dataset
from transformers import BertTokenizer

from hf_incremental import CheckpointError, retire_label
from hf_incremental.checkpoint.locate import find_state
from hf_incremental.checkpoint.state_files import check_contents
from hf_incremental.head import find_head, head_inputs
from hf_incremental.strategies.veto.channels import MODEL_TYPES, Channels, has_room
from hf_incremental.strategies.veto.old_words import word_shares
from hf_incremental.strategies.veto.word_scores import word_scores
from hf_incremental.trainer.task import Task
from tests import tiny

WORDS = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)][:1200]
TOPIC = WORDS[600:620]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", ".", "a", *WORDS]
TOKENIZER = BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)})


def texts(words, count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(words, k=5) + chance.choices(WORDS[:5], k=2)) for _ in range(count)]


OTHERS = texts(WORDS[:500], 100, 1)


def stock(kind="bert", **kwargs):
    names = {0: "no", 1: "yes"}
    model = tiny.classifier(kind, vocab_size=len(TOKENS), id2label=names, max_position_embeddings=40, **kwargs)
    find_head(model).bias.data += 0.01
    return model.eval()


@pytest.fixture
def trainer_for(make_trainer):
    def make(model, label, words, **kwargs):
        rows = Dataset.from_dict({"text": texts(words, 60, 0), "label": [label] * 60})
        return make_trainer(model, rows, trainer_kwargs={"processing_class": TOKENIZER}, num_train_epochs=1, **kwargs)

    return make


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
    scores = word_scores(torch.tensor([3.0, 1, 0]), torch.tensor([0.25, 0.25, 0.5]), torch.zeros(3, 2))
    assert scores.exp().tolist() == pytest.approx([4 / 2, 2 / 2, 1 / 3], abs=1e-3)


def share(model, rows, *labels):
    return sum(model.config.id2label[answer] in labels for answer in answers(model, rows).tolist()) / len(rows)


@pytest.mark.parametrize("kind", MODEL_TYPES)
@torch.no_grad()
def test_channels_carry_mean_scores_and_change_no_logit(kind):
    deeper = {"n_layers": 3} if kind == "distilbert" else {"num_hidden_layers": 3, "embedding_size": 48}
    model = stock(kind, **deeper)
    for name, weight in model.named_parameters():
        if "bias" in name or "norm" in name.lower():
            weight += 0.1 * torch.randn_like(weight)
    batch = TOKENIZER([row[: 4 * (1 + at % 7)] for at, row in enumerate(OTHERS)], padding=True, return_tensors="pt")
    scores, thresholds = torch.randn(2, len(TOKENS)), torch.tensor([0.3, -0.2])
    scores[:, TOKENIZER.cls_token_id] = 0

    def probe():
        return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits

    assert has_room(model)
    channels = Channels(model)
    site = channels.least_used(probe)
    channels.clear(site, 2)
    before = probe()
    reading = channels.carry(site, scores, thresholds, probe)
    with head_inputs(model) as seen:
        assert (probe() - before).abs().max() < 0.02
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    means = torch.stack([scores[:, ids[mask]].mean(1) for ids, mask in rows]) - thresholds
    for sent, arrived in zip(means.T, reading @ seen[0].T, strict=True):
        assert torch.cosine_similarity(sent, arrived, dim=0) > 0.98
    channels.clear(site, 2)
    assert torch.equal(probe(), before)


def test_other_layouts_and_frozen_weights_have_no_room():
    frozen = stock()
    frozen.get_input_embeddings().requires_grad_(False)
    assert not any(map(has_room, [frozen, stock().bfloat16(), stock("electra"), tiny.classifier("gpt2")]))


def test_a_model_that_a_channel_would_swamp_gets_no_veto(trainer_for):
    model = stock()
    with torch.no_grad():
        # As in MiniLM, one coordinate is huge at the first position alone.
        embeddings = model.bert.embeddings
        for table in (embeddings.word_embeddings, embeddings.position_embeddings, embeddings.token_type_embeddings):
            table.weight -= table.weight.mean(1, keepdim=True)
            table.weight[:, 0] = 0
        embeddings.word_embeddings.weight[TOKENIZER.cls_token_id, 0] = embeddings.LayerNorm.weight[0] = 100
        model.bert.encoder.layer[0].attention.self.value.weight[:, 0] = 0
    before = tiny.weights(model.bert)
    trainer_for(model, "topic", TOPIC).train()
    assert tiny.same_weights(before, tiny.weights(model.bert))


def test_a_veto_that_disturbs_the_model_is_taken_out(trainer_for, monkeypatch, caplog):
    monkeypatch.setattr("hf_incremental.strategies.veto.channels.AMPLITUDE", 100)
    model = stock()
    trainer_for(model, "topic", TOPIC).train()
    assert "no veto" in caplog.text
    assert model.get_input_embeddings().weight.abs().max() < 1


def test_each_task_keeps_the_earlier_vetoes(trainer_for, tmp_path):
    model, topics = stock(), {"first": TOPIC, "second": WORDS[700:720]}
    for label, words in topics.items():
        trainer = trainer_for(model, label, words, learning_rate=1e-3)
        trainer.train()
        trainer.save_model(tmp_path / label)
        model = tiny.load(tmp_path / label)
        assert share(model, OTHERS, "no", "yes") > 0.97
    assert all(share(model, texts(words, 100, 2), label) > 0.9 for label, words in topics.items())


def test_more_rows_of_a_label_add_to_its_words(trainer_for):
    model, later = stock(), WORDS[700:720]
    trainer_for(model, "topic", TOPIC).train()
    assert share(model, texts(later, 100, 2), "topic") < 0.2
    trainer_for(model, "topic", later).train()
    assert all(share(model, texts(words, 100, 2), "topic") > 0.8 for words in (TOPIC, later))
    assert share(model, OTHERS, "no", "yes") > 0.95


def test_finishing_twice_gives_the_same_weights(trainer_for, monkeypatch):
    model, finish, results = stock(), Task.finish, []

    def twice(task):
        for _ in range(2):
            state = finish(task)
            results.append(tiny.weights(model))
        return state

    monkeypatch.setattr(Task, "finish", twice)
    trainer_for(model, "topic", TOPIC).train()
    assert "veto.site" in find_state(model).statistics
    assert tiny.same_weights(*results)


def test_retiring_a_label_renumbers_what_is_stored(trainer_for):
    model = stock()
    trainer_for(model, "first", TOPIC).train()
    retire_label(model, "no")
    stored = find_state(model).statistics
    assert stored["recalled"].tolist() == [True, False]
    assert stored["veto.members"].tolist() == [[0], [1]]
    trainer_for(model, "second", WORDS[700:720]).train()
    assert share(model, OTHERS, "yes") > 0.95


def test_an_unsound_veto_is_refused(trainer_for):
    model = stock()
    trainer_for(model, "topic", TOPIC).train()
    state = find_state(model)
    check_contents(state, model, "here")
    changes = {
        "recalled": torch.tensor([0, 7]),
        "veto.site": state.statistics["veto.site"] + 48,
        "veto.members": torch.ones(2, 1),
        "veto.counts": -state.statistics["veto.counts"],
    }
    for name, values in changes.items():
        with pytest.raises(CheckpointError, match=name.partition(".")[0]):
            check_contents(replace(state, statistics=state.statistics | {name: values}), model, "here")
