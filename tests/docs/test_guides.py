"""The README and each guide, as a reader follows them, with tiny models in place of the real ones."""

import re
from pathlib import Path

import pytest
from transformers import Trainer

from hf_incremental import IncrementalTrainerMixin
from hf_incremental.checkpoint.sources import read_manifest
from tests.examples.conftest import ROOT

VERDICT = re.compile(r"^(Passed|Failed): --max-drop", re.MULTILINE)
# So that only one worker has to pretrain the chat model.
chats = pytest.mark.xdist_group("chat guides")


def labels(model):
    return set(read_manifest(model)["labels"])


@pytest.fixture
def _chat_model(chat_model):
    Path("HuggingFaceTB").mkdir()
    Path("HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(chat_model)


@chats
def test_readme(follow, _chat_model):
    printed = follow("README.md").printed
    assert len(labels("outputs/intents")) == 8
    assert re.search(r"Accuracy, old: .*Accuracy, new: .*answers to general requests changed.*France\?,", printed, re.S)


def test_add_labels(follow):
    answers = follow("docs/guides/add-labels.md").names["answers"]
    assert len(labels("outputs/shop-v3")) == 12
    assert {answer["label"] for answer in answers} <= labels("outputs/shop-v3")
    assert read_manifest("outputs/head")["method"] == "ssfn" and labels("outputs/head") == labels("outputs/shop-v2")


def test_edit_labels(follow):
    printed = follow("docs/guides/edit-labels.md").printed
    assert "40 new, 77 known, 3 corrected" in printed and "Removed 30 rows" in printed
    assert labels("outputs/edit-v4") == {"cancel_order", "order_status", "checkout_error", "payment_declined"}
    assert labels("outputs/edit-v5") == {"cancel_order", "order_status"}
    assert len(labels("outputs/edit-both")) == 8


def test_hub_model(follow):
    answers = follow("docs/guides/hub-model.md").names["answers"]
    assert answers[-1]["label"] == "SUPPORT"
    # Of the 200 reviews, those that the tiny vocabulary makes alike count once.
    assert read_manifest("outputs/sentiment")["tasks"][0]["rows_unlabeled"] > 150
    assert labels("outputs/sentiment") == {"NEGATIVE", "POSITIVE", "SUPPORT"}


@chats
def test_chat(follow, _chat_model):
    guide = follow("docs/guides/chat.md")
    assert "drift" in read_manifest("outputs/router")["tasks"][0]
    assert VERDICT.search(guide.printed)
    assert {IncrementalTrainerMixin, Trainer} <= set(guide.names["IncrementalSFTTrainer"].__mro__)


def test_release(follow):
    pytest.importorskip("torch", minversion="2.13", reason="The guide exports to ONNX")
    guide = follow("docs/guides/release.md")
    assert VERDICT.search(guide.printed) and Path("outputs/report.html").exists()
    assert guide.names["label"] == guide.names["predictor"]("Where is my order?")[0]["label"]


def test_many_gpus(follow):
    follow("docs/guides/many-gpus.md")
    assert len(labels("outputs/launched")) == 4


def test_share(follow, hub):
    hub.log_in("acme")
    follow("docs/guides/share.md")
    assert [len(labels(f"acme/intents@{revision}")) for revision in ("task-1", "main", "refs/pr/1")] == [4, 8, 12]
    private, public = hub.repos["acme/intents"], hub.repos["acme/intents-public"]
    assert private.private and "incremental/replay.parquet" in private.files()
    assert not public.private and not any(name.endswith(".parquet") for name in public.files())


def test_task_types(follow):
    assert "spans" in follow("docs/guides/task-types.md").names["answer"]
    assert {"B-product", "B-city"} <= labels("outputs/tagger")


def test_extending(follow):
    names = follow("docs/guides/extending.md").names
    assert names["trainer"].strategies[0].old
    assert names["model"].config.num_labels == 8 and len(names["buffer"]) == 40


def test_no_guide_lacks_a_test():
    followed = re.findall(r'follow\("docs/guides/(\S+\.md)"', Path(__file__).read_text(encoding="utf-8"))
    assert {page.name for page in ROOT.glob("docs/guides/*")} == set(followed)
