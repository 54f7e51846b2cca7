import random

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset
from scipy.stats import spearmanr
from torch.testing import assert_close

from hf_incremental import Predictor, attach_ssfn_head, forget_rows
from hf_incremental.data import DatasetInputs
from hf_incremental.ssfn.network import unit_length
from hf_incremental.ssfn.pairs import pair_features
from hf_incremental.ssfn.settings import REGRESSION, SSFNSettings
from hf_incremental.ssfn.updates import new_learner
from tests import tiny
from tests.cli.conftest import command, write  # noqa: F401
from tests.ssfn.sentence_models import write_encoder

PAIRS = [("applea", "the boatb of cloudc"), ("my drumd " * 40, "eaglea"), ("boata " * 20, "ferna is " * 20), ("a", "")]


def pairs(count=60, seed=0):
    chance, rows = random.Random(seed), tiny.rows(tiny.FIRST, seed=seed).to_list()
    chosen = [chance.sample(rows, 2) for _ in range(count)]
    return Dataset.from_list(
        [
            {"text": one["text"], "text_pair": other["text"], "label": f"same: {one['label'] == other['label']}"}
            for one, other in chosen
        ]
    )


def attached(folder):
    return attach_ssfn_head(hf.AutoModel.from_pretrained(folder), depths=(), width=32)


def features(model, tokenizer, rows):
    items = [dict(zip(("text", "text_pair"), row, strict=False)) for row in rows]
    return model.features(**DatasetInputs(items, model, tokenizer).batch(range(len(items))))


@pytest.mark.parametrize("template", ["[CLS] $A [SEP] $B:1 [SEP]:1", "[CLS] $A [SEP] [SEP] $B [SEP]"])
def test_each_text_is_embedded_as_it_would_be_alone(tmp_path, make_trainer, template):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = type(tokenizer.backend_tokenizer.post_processor)(
        single="[CLS] $A [SEP]", pair=template, special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    folder = write_encoder(tmp_path / "encoder", tokenizer=tokenizer, prompt="of the ", max_seq_length=20)
    model, single = attached(folder), attached(folder)
    make_trainer(model, pairs(), trainer_kwargs={"processing_class": tokenizer}).train()
    assert model.settings.baseline_input and not model.settings.num_layers
    sides = (unit_length(features(single, tokenizer, [[text] for text in side])) for side in zip(*PAIRS, strict=True))
    expected = pair_features(*sides)
    assert_close(features(model, tokenizer, PAIRS), expected)
    assert_close(model.features(**tokenizer(PAIRS, padding=True, return_tensors="pt")), expected)


def test_a_head_that_did_not_start_on_pairs_keeps_reading_them_together(tmp_path, make_trainer):
    folder = write_encoder(tmp_path / "encoder")
    make_trainer(model := attached(folder), tiny.rows(tiny.FIRST)).train()
    make_trainer(model, pairs(200)).train()
    together = attach_ssfn_head(hf.AutoModel.from_pretrained(folder), pooling="mean", depths=())
    make_trainer(together, pairs(), {"ssfn_width": 32}).train()
    assert_close(*(features(one, tiny.tokenizer(), PAIRS) for one in (model, together)))


def test_long_pairs_of_a_first_task_are_known_again(tmp_path, make_trainer):
    model = attached(write_encoder(tmp_path / "encoder", max_seq_length=6))
    make_trainer(model, rows := pairs()).train()
    assert forget_rows(model, rows.select(range(3)), tiny.tokenizer()) == 3


def test_pairs_are_learned_in_two_tasks_and_exported(tmp_path, command, write):  # noqa: F811
    pytest.importorskip("torch", minversion="2.13")
    model, served = tmp_path / "model", tmp_path / "served"
    for seed, start in enumerate([write_encoder(tmp_path / "encoder", prompt="my ", max_seq_length=12), model]):
        rows = write("rows.csv", pairs(150, seed))
        assert command("learn", "--model", start, "--train", rows, "--output", model).status == 0
    assert (result := command("export", "--model", model, "--output", served)).status == 0, result.err
    test = pairs(100, seed=9)
    rows = [*zip(test["text"], test["text_pair"], strict=True), *PAIRS[:3]]
    ours, theirs = Predictor(served)(rows), Predictor(model)(rows)
    assert np.mean([row["label"] == label for row, label in zip(ours, test["label"], strict=False)]) > 0.9
    np.testing.assert_allclose(*([row["score"] for row in found] for found in (ours, theirs)), atol=1e-4)


@pytest.mark.parametrize("width", [128, 768])
def test_a_few_noisy_rows_do_not_lead_the_head_away_from_the_cosine(width):
    first = unit_length(torch.randn(600, width))
    second = unit_length(first * torch.rand(600, 1) * 2 + unit_length(torch.randn(600, width)))
    cosine, learner = (
        (first * second).sum(1),
        new_learner(SSFNSettings(num_layers=0, baseline_input=True), REGRESSION, "cpu"),
    )
    learner.add(pair_features(first, second)[:100], (cosine + 0.15 * torch.randn(600))[:100].tolist())
    assert spearmanr(learner.solve()[1](pair_features(first, second)[100:])[:, 0], cosine[100:])[0] > 0.99
