import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset

from hf_incremental import DataError, IncrementalError, Predictor
from hf_incremental.serving.runtime import Description, Outputs, Runtime
from hf_incremental.serving.suggestion import similar_groups, spread_out
from hf_incremental.serving.words import located_words, spans_of, word_logits
from tests import tiny
from tests.serving.conftest import STORED, TEXTS, table

TAGGER = STORED / "token-classification"


@pytest.mark.parametrize("is_exported", [True, False])
def test_threads_share_a_predictor(calibrated, exported, is_exported):
    predictor = Predictor(exported(calibrated("classification")) if is_exported else calibrated("classification"))
    requests = [TEXTS[at:] * 3 for at in range(0, 60, 3)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predictor, requests)) == list(map(predictor, requests))


def test_inputs_of_any_shape():
    predictor = Predictor(STORED / "classification")
    assert predictor([]) == [] and predictor(TEXTS[0]) == predictor(iter(TEXTS[:1]))
    assert predictor([" ", TEXTS[0]]) == [{"label": None, "score": None}, *predictor(TEXTS[0])]
    for inputs, cause in [([TEXTS[0], None], "Row 1 is None"), ([TEXTS[0], TEXTS[:2]], "pairs"), ([TEXTS], "Row 0")]:
        with pytest.raises(DataError, match=cause):
            predictor(inputs)


@pytest.mark.parametrize("name", ["classification", "multi-label"])
def test_top_k(command, write, name):
    model, source = tiny.load(STORED / name), write("rows.csv", Dataset.from_dict({"text": TEXTS}))
    logits = tiny.logits(model, {"text": TEXTS})
    scores, ids = (logits.softmax(1) if name == "classification" else logits.sigmoid()).topk(2)
    rows = table(command("predict", "--model", STORED / name, "--data", source, "--top-k", 2))
    assert [row["top_labels"] for row in rows] == [
        "|".join(map(model.config.id2label.get, one)) for one in ids.tolist()
    ]
    np.testing.assert_allclose(np.array([row["top_scores"].split("|") for row in rows], float), scores, atol=1e-5)


def test_spans_are_found_between_punctuation_at_the_cells_own_offsets(command, write):
    text = "  the a e\u0301/the a (boatb). the a" + " clouda the a" * 30
    source = write("rows.jsonl", Dataset.from_dict({"text": [text]}))
    (row,) = table(command("predict", "--model", TAGGER, "--data", source, "--spans"))
    found = [(span["text"], span["label"], span["start"], span["end"]) for span in json.loads(row["spans"])]
    assert found[0] == ("boatb", "boat", text.index("boatb"), text.index(")."))
    assert found[-1] == ("clouda", "cloud", text.rindex("clouda"), text.rindex(" the"))
    assert row["prediction"].split("|") == [span[1] for span in found]


def test_an_entity_keeps_the_characters_between_its_words():
    words = located_words({"text": "Sarah/Tom of Coca-Cola  Co.在東京"}, split_punctuation=True)
    assert words.words == ["Sarah", "/", "Tom", "of", "Coca", "-", "Cola", "Co", ".", "在", "東", "京"]
    tags = ["B-PER", "O", "I-PER", "O", "B-ORG", *["I-ORG"] * 3, "O", "O", "B-LOC", "I-LOC"]
    found = [(span["text"], span["score"]) for span in spans_of(words, tags, range(12))]
    assert found == [("Sarah", 0), ("Tom", 2), ("Coca-Cola  Co", 5.5), ("東京", 10.5)]


def test_a_long_text_has_a_tag_for_every_word():
    (row,) = Predictor(TAGGER)("applea the a " * 40)
    assert row["label"] == ["B-apple", "O", "O"] * 40


class Numbered(Runtime):
    """A word is "position:tokens", and each token's logits are that position and its own distance from a cut."""

    description = Description("", "tags", "tags", "text", [], 32, None)

    def learned_labels(self):
        return []

    def run(self, items):
        found = Outputs()
        for item in items:
            words = [tuple(map(int, word.split(":"))) for word in item["tokens"]]
            ids = [at for at, (_, size) in enumerate(words) for _ in range(size)][:32]
            found.word_ids.append(ids)
            found.truncated.append(len(ids) == 32)
            found.logits.append([(words[id][0], ids.index(id) == at, id) for at, id in enumerate(ids)])
        return found


@pytest.mark.parametrize("sizes", [[1], [0, 1, 2, 3], [1, 1, 1, 40], [0, 0, 0, 0, 1], [0], [40]])
def test_windows_give_each_word_its_first_token(sizes):
    chance = random.Random(0)
    sentences = [chance.choices(sizes, k=length) for length in (0, 1, 31, 32, 33, 200)]
    found = word_logits(Numbered(), [[f"{at}:{size}" for at, size in enumerate(row)] for row in sentences])
    for row, logits in zip(sentences, found, strict=True):
        assert {at: one[:2] for at, one in logits.items()} == {at: (at, True) for at, size in enumerate(row) if size}
        if sizes == [1]:
            assert all(words_before >= min(at, 4) for at, (_, _, words_before) in logits.items())


def test_explanations(command, write):
    model, predictor = tiny.load(STORED / "classification"), Predictor(STORED / "classification")
    (row,) = predictor("the boata of", explain=True)
    odds = tiny.logits(model, {"text": ["the boata of", "the of"]}).softmax(1)[:, model.config.label2id["boat"]].logit()
    assert row["words"][0] == {"word": "boata", "weight": pytest.approx(float(odds[0] - odds[1]), abs=1e-3)}
    stored = pq.read_table(STORED / "classification" / "incremental" / "replay.parquet")["text"].to_pylist()
    features = model.bert(**tiny.tokenizer()(["the boata of", *stored], padding=True, return_tensors="pt"))[1]
    nearest = torch.cosine_similarity(features[:1], features[1:]).topk(3).indices
    assert [example["text"] for example in row["examples"]] == [stored[at] for at in nearest]
    source = write("rows.csv", Dataset.from_dict({"text": [text := row["examples"][2]["text"]]}))
    (row,) = table(command("predict", "--model", STORED / "classification", "--data", source, "--explain"))
    assert json.loads(row["nearest_examples"])[0] == {"text": text, "label": "boat", "task": 1, "similarity": 1}
    assert Predictor(STORED / "ssfn")("the boata", explain=True)[0]["examples"] == []


def test_suggestions_are_the_close_calls_and_never_repeat():
    mixed = ["applea boata", "cloudb boatb", "applec cloudc"]
    texts = ["", *TEXTS, *mixed, *mixed]
    predictor = Predictor(STORED / "ssfn")
    assert texts[predictor.suggest(texts, 1).rows[0]] in mixed
    assert sorted(texts[row] for row in predictor.suggest(texts, 500).rows) == sorted([*TEXTS, *mixed])


def test_suggestions_are_spread_out():
    features = np.eye(3, dtype=np.float32)[[0, 0, 0, 1, 1, 2]]
    assert spread_out(features, 3) == [0, 3, 5] and spread_out(features, 4) == [0, 3, 5, 1]


def test_groups_leave_out_strays_and_the_largest_leads():
    topics = [0] * 6 + [1] * 9 + [2] * 2
    features = np.eye(20, dtype=np.float32)[topics] + np.random.default_rng(0).normal(0, 0.1, (17, 20))
    assert list(map(sorted, similar_groups(features))) == [[*range(6, 15)], [*range(6)]]


def test_rejected_rows_are_grouped_by_topic(command, write, calibrated):
    source = write("rows.csv", tiny.rows(tiny.FIRST + tiny.SECOND, 40, seed=2))
    result = command("predict", "--model", calibrated("ssfn"), "--data", source, "--suggest", 6)
    rows = table(result)
    assert len(rows) == 6 and {row["label"] for row in rows[:2]} <= set(tiny.SECOND)
    for row in rows[:2]:
        assert not row["prediction"] and row["group"].split()[1].startswith(row["label"]) and row["group"] in result.err


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("classification", ["--spans"], "--spans is for taggers"),
        ("token-classification", ["--top-k", 2], "--top-k is for classifiers"),
        ("regression", ["--suggest", 2], "--suggest is for classifiers"),
        ("classification", ["--top-k", 0], "--top-k must be a whole number"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(command, valid, name, flags, cause):
    result = command("predict", "--model", STORED / name, "--data", valid, *flags)
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_a_bad_threshold():
    with pytest.raises(IncrementalError, match="threshold"):
        Predictor(STORED / "ssfn")(TEXTS, threshold=2)
