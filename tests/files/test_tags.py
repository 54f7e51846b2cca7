"""Words with a tag each, from CoNLL files and from list columns."""

import csv
import io
import json
import sys

import datasets
import numpy as np
import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, conll, read_examples, stream_inputs

SENTENCES = [
    (["#", "Ana", "said", '"', "NA", "it's"], ["O", "B-person", "O", "O", "O", "O"]),
    (["#año", "in", "New", "York", "007"], ["O", "O", "B-place", "I-place", "O"]),
]
CLEAN = {"tokens": [words for words, _ in SENTENCES], "label": [tags for _, tags in SENTENCES]}


def lines(form="{word}\t{tag}", gap="\n", before=""):
    return gap.join(
        before
        + "".join(form.format(n=n, word=word, tag=tag) + "\n" for n, (word, tag) in enumerate(zip(*s, strict=True), 1))
        for s in SENTENCES
    )


def table(show, header=("tokens", "ner_tags"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows([header, *(map(show, sentence) for sentence in SENTENCES)])
    return stream.getvalue()


CONLLU = lines(
    "{n}\t{word}\t_\t{tag}\t_\t_\t0\tdep\t_\tSpaceAfter=No", before="# text = a b\n1-2\tab" + "\t_" * 8 + "\n"
)
FORMS = {
    "tabs.conll": lines(),
    "spaces.bio": lines("{word}  {tag} "),
    "no_last_break.iob": lines().rstrip(),
    "blank_looking.conll": lines(gap="\t\n \n"),
    "windows.conll": lines().replace("\n", "\r\n").encode("utf-8-sig"),
    "cp1252.conll": lines().encode("cp1252"),
    "2003.txt": lines("{word} NNP B-NP {tag}", before="-DOCSTART- -X- -X- O\n\n"),
    "comments.conll": lines("{word} _ _ {tag}", before="# id 7\tdomain=en\n"),
    "numbered.tsv": lines("{n}\t{word}\t{tag}"),
    "treebank.conllu": CONLLU,
    "words.tsv": lines(),
    "header.tsv": "Tokens\tTags\n" + lines(),
    "sentence_ids.tsv": "Sentence #\tWord\tTag\tPOS\n"
    + "".join(f"{i}\t{w}\t{t}\tX\n" for i, s in enumerate(SENTENCES) for w, t in zip(*s, strict=True)),
    "lists.jsonl": "\n".join(json.dumps({"words": w, "pos_tags": w, "ner_tags": t}) for w, t in SENTENCES),
    "json_lists.csv": table(json.dumps),
    "python_lists.csv": table(repr),
    "numpy_lists.csv": table(lambda items: str(np.array(items))),
    "sentences.tsv": table(" ".join, ("text", "labels"), delimiter="\t"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_sentences(read, name):
    assert read(FORMS[name], name, target="tags").rows.to_dict() == CLEAN


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_class_labels_are_spelled_out(save):
    names = datasets.List(datasets.ClassLabel(names=["I-place", "O", "B-place", "B-person"]))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), label=names)
    getattr(datasets.Dataset.from_dict(CLEAN, features), save)("rows.parquet")
    assert read_examples("rows.parquet", ReadOptions(), target="tags").rows.to_dict() == CLEAN


def test_ids_and_spellings_are_treated_as_for_labels(read):
    tagger = {"target": "tags", "known_labels": ["O", "B-PER"]}
    assert read("a b-per\nb o\nc B-LOC\n", "a.conll", **tagger).rows[0]["label"] == ["B-PER", "O", "B-LOC"]
    ids = '{"tokens": ["a", "b", "c"], "tags": [0, 1, 0]}'
    with pytest.raises(DataError, match="--label-ids"):
        read(ids, "a.jsonl", **tagger)
    assert read(ids, "a.jsonl", label_ids=True, **tagger).rows[0]["label"] == ["O", "B-PER", "O"]


@pytest.mark.parametrize(("header", "column"), [("", "2"), ("word pos ner\n", "pos")])
def test_another_column_is_chosen_by_number_or_name(read, header, column):
    result = read(header + "Ana NNP B-person\nleft VBD O\n", "a.conll", target="tags", label_column=column)
    assert result.rows.to_list() == [{"tokens": ["Ana", "left"], "label": ["NNP", "VBD"]}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a O\n\nb O\nc\n", "a.conll, line 4: 1 columns, where the first word has 2"),
        ("a.conll", "a\nb\n", "no obvious label column"),
        ("a.conll", "\n\n", "has no rows"),
        ("a.conll", "a O\n" * 51, "line 1: a sentence of over 50 words"),
        ("a.json", '[{"tokens": ["a", "b"], "tags": ["O"]}]', "a.json, row 1: 2 words, but 1 tags"),
        ("a.json", '[{"tokens": ["a", "b"], "tags": ["O", null]}]', "row 1: 2 words, but 1 tags"),
        ("a.json", '[{"tokens": [{"text": "a"}], "tags": ["O"]}]', "row 1: the text is a dict"),
        ("a.csv", "words,tags\n" + "a,O\n" * 20, "one word in each row"),
    ],
)
def test_bad_files_are_explained(read, monkeypatch, name, content, message):
    monkeypatch.setattr(conll, "MAX_SENTENCE_WORDS", 50)
    with pytest.raises(DataError, match=message):
        read(content, name, target="tags")


def test_a_classifier_refuses_conll(read):
    with pytest.raises(DataError, match="token classification"):
        read(lines(), "a.conll")


def inputs(source):
    return [item for chunk in stream_inputs(source, ReadOptions(), target="tags") for item in chunk.inputs]


@pytest.mark.parametrize("name", ["tabs.conll", "2003.txt", "words.tsv", "lists.jsonl", "python_lists.csv"])
def test_words_reach_a_tagger_as_tokens(write, name):
    assert inputs(write(FORMS[name], name)) == [{"tokens": words} for words in CLEAN["tokens"]]


def test_words_without_tags_and_standard_input(write, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines().encode())))
    assert inputs("-") == inputs(write(lines("{word}"), "a.conll")) == [{"tokens": words} for words in CLEAN["tokens"]]


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "text\n"), ("a.tsv", "text\n")])
def test_texts_reach_a_tagger_as_texts(write, name, header):
    assert inputs(write(header + "Ana left\nNew York\n", name)) == [{"text": "Ana left"}, {"text": "New York"}]
