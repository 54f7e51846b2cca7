"""Tasks that an untrained encoder cannot do, and that interfere with one another.

A text has two keywords of its label among words of no label. The second task's texts also hold the first task's
keywords, at random, so that training on them teaches the encoder to ignore those.
"""

import random

import torch
from datasets import Dataset

from tests import tiny

OLD, NEW = ["a", "b", "c"], ["d", "e", "f"]
KEYWORDS = {label: range(10 + 12 * at, 22 + 12 * at) for at, label in enumerate(OLD + NEW)}
NOISE = range(82, 110)
SIZES = {"vocab_size": 110, "hidden_size": 16, "intermediate_size": 16}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def model(seed=0, **settings):
    return tiny.classifier(seed=seed, **SIZES, **NO_DROPOUT, **settings)


def rows(labels, per_label=80, seed=0):
    chance, found = random.Random(f"{seed}{labels}"), []
    for label in labels * per_label:
        others = [word for old in OLD for word in KEYWORDS[old]] if label in NEW else NOISE
        words = chance.choices(KEYWORDS[label], k=2) + chance.choices(others, k=2) + chance.choices(NOISE, k=2)
        found.append({"input_ids": [2, *chance.sample(words, 6), 3], "label": label})
    return Dataset.from_list(found)


@torch.no_grad()
def logits(classifier, labels):
    return classifier.eval()(torch.tensor(rows(labels, seed=9)["input_ids"][:])).logits


def accuracy(classifier, labels):
    names = [classifier.config.id2label[best] for best in logits(classifier, labels).argmax(1).tolist()]
    return sum(name == label for name, label in zip(names, labels * 80, strict=True)) / len(names)
