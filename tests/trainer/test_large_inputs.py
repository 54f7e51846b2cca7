"""Inputs that are far larger than a model takes."""

import pytest
from datasets import Dataset
from transformers import AutoModel, AutoModelForTokenClassification

from hf_incremental import IncrementalError, attach_ssfn_head
from hf_incremental.data.encoding import Encoder
from hf_incremental.data.long_texts import PART_CHARACTERS
from hf_incremental.tasks import texts
from tests import tiny

LONG = " ".join(tiny.rows(tiny.FIRST)["text"][:] * 150)


@pytest.fixture
def watched(monkeypatch):
    """The lengths of the texts that any tokenizer is given."""
    sizes, kind = [], type(tiny.tokenizer())
    call = kind.__call__

    def counted(self, *columns, **options):
        sizes.extend(len("".join(row)) for column in (*columns, options.get("text_target") or []) for row in column)
        return call(self, *columns, **options)

    monkeypatch.setattr(kind, "__call__", counted)
    return sizes


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("gap", [0, 2 * PART_CHARACTERS])
def test_a_long_text_gives_the_same_tokens_from_a_part_of_it(watched, side, gap):
    tokenizer, text = tiny.tokenizer(truncation_side=side), " " * gap + LONG + " " * gap
    tokens = Encoder(tiny.classifier(), tokenizer, ("text", "pair")).tokens([{"text": text, "pair": "my boata"}])
    assert max(watched) <= 4 * PART_CHARACTERS < len(LONG)
    assert tokens["input_ids"] == tokenizer([text], ["my boata"], truncation=True, max_length=32)["input_ids"]


def test_a_tagger_tokenizes_only_the_first_words(watched):
    encoder = Encoder(AutoModelForTokenClassification.from_config(tiny.config()), tiny.tokenizer(), ("text",))
    assert encoder.word_ids([{"text": LONG}]) == [[None, *range(30), None]]
    assert max(watched) < PART_CHARACTERS


def test_a_language_model_gets_every_token_of_a_long_text(watched):
    tokenizer = tiny.tokenizer()
    pieces = texts.pieces(tokenizer, "text", True, 1000, False, {"text": [LONG]})["input_ids"]
    pair = texts.pairs(tokenizer, "text", "label", 8, {"text": [LONG], "label": [LONG]})
    assert max(watched) <= PART_CHARACTERS
    whole = tokenizer([LONG])["input_ids"][0]
    assert [token for piece in pieces for token in piece[1:-1]] == whole[1:-1]
    assert pair["input_ids"] == pair["labels"] == [whole[:7] + whole[-1:]]


def test_too_many_labels_for_an_ssfn_head_are_refused_before_the_encoder_runs(make_trainer):
    model = attach_ssfn_head(AutoModel.from_config(tiny.config()))
    model.encoder.register_forward_pre_hook(lambda *_: pytest.fail("The encoder ran"))
    rows = Dataset.from_dict({"text": ["my boata"] * 10_001, "label": [f"id {number}" for number in range(10_001)]})
    with pytest.raises(IncrementalError, match="at most 10,000 labels, but got 10,001"):
        make_trainer(model, rows).train()
