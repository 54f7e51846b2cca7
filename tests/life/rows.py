"""Rows as lists of (text, label), which are easy to edit."""

import torch
from datasets import Dataset

from hf_incremental.checkpoint.locate import attached
from tests import tiny

TEST = tiny.rows(list(tiny.WORDS), per_topic=5, seed=9)


def pairs(topics, per_topic=30, seed=0):
    return [(row["text"], row["label"]) for row in tiny.rows(topics, per_topic, seed)]


def table(rows):
    return Dataset.from_dict({"text": [text for text, _ in rows], "label": [label for _, label in rows]})


def relabelled(rows, **names):
    return [(text, names.get(label, label)) for text, label in rows]


def counts(model):
    state = attached(model)
    return {name: round(count) for name, count in zip(state.labels, state.statistics["counts"].tolist(), strict=True)}


def assert_same_model(first, second):
    assert first.config.label2id.keys() == second.config.label2id.keys()
    columns = [second.config.label2id[label] for label in first.config.label2id]
    ours, theirs = tiny.logits(first, TEST), tiny.logits(second, TEST)[:, columns]
    torch.testing.assert_close(ours.softmax(1), theirs.softmax(1), atol=2e-3, rtol=0)
