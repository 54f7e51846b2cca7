"""Exports of labelling tools give the rows that a clean file would."""

import json
from pathlib import Path

import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, read_examples, stream_inputs
from tests.files.exports import (
    WRITERS,
    argilla_1,
    argilla_record,
    argilla_row,
    delimited,
    doccano,
    json_lines,
    parquet,
    prodigy_task,
    studio_annotation,
    studio_rows,
    studio_task,
)

CLASSES = [("My card, it's gone", "lost card"), ('Où est le "bureau"?', "no"), ("007", "lost card")]
SEVERAL = [("Late and broken", ["delay", "damage"]), ("Only late", ["delay"]), ("Thanks", [])]
ENTITIES = [("Fly to New York, or Zürich.", [(7, 15, "city"), (20, 26, "city")]), ("No thanks", [])]
FOR_LABELS = [name for name in WRITERS if "relations" not in name]


def pairs(result):
    return [tuple(row.values()) for row in result.rows]


def choices(*names, **more):
    return studio_annotation([{"choices": list(names)}], **more)


@pytest.mark.parametrize("name", FOR_LABELS)
def test_classification(read, name):
    assert pairs(read(WRITERS[name](CLASSES, False), name)) == CLASSES


@pytest.mark.parametrize("name", FOR_LABELS)
def test_several_labels(read, name):
    rows = SEVERAL[:2] if name.startswith("rasa") else SEVERAL
    assert pairs(read(WRITERS[name](rows, False), name, target="multi_label")) == rows


@pytest.mark.parametrize("name", FOR_LABELS)
def test_joined_labels_never_become_one(read, name):
    with pytest.raises(DataError, match="2 labels, where this task takes one"):
        read(WRITERS[name](SEVERAL[:2], False), name)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "doccano.csv"])
def test_spans(read, name):
    assert pairs(read(WRITERS[name](ENTITIES, True), name, target="tags")) == [
        (
            ["Fly", "to", "New", "York", ",", "or", "Zürich", "."],
            ["O", "O", "B-city", "I-city", "O", "O", "B-city", "O"],
        ),
        (["No", "thanks"], ["O", "O"]),
    ]


@pytest.mark.parametrize(
    "name", ["label-studio.json", "label-studio.csv", "doccano.jsonl", "prodigy.jsonl", "argilla.json"]
)
def test_a_classifier_is_told_what_spans_are_for(read, name):
    with pytest.raises(DataError, match="Pass --task token-classification"):
        read(WRITERS[name](ENTITIES, True), name)


@pytest.mark.parametrize("name", FOR_LABELS)
def test_an_export_can_be_predicted(write, name):
    (chunk,) = stream_inputs(write(WRITERS[name](CLASSES, False), name), ReadOptions())
    assert chunk.inputs == [{"text": text} for text, _ in CLASSES]


@pytest.mark.parametrize(
    "cell",
    [
        *('{"choices": ["a", "b"]}', "{'choices': ['a', 'b']}", {"choices": ["a", "b"]}, "a#b"),
        *('[{"taxonomy": [["a"], ["b"]]}]', "('a', 'b')", "{'a', 'b'}", "{a,b}", "['a', 'b']"),
    ],
)
def test_a_tools_cell_in_a_plain_table(read, cell):
    content = json_lines([{"text": "x", "label": cell}, {"text": "y", "label": "a"}])
    assert read(content, "a.jsonl", target="multi_label").rows["label"] == [["a", "b"], ["a"]]
    if cell != "{a,b}":
        with pytest.raises(DataError, match="labels, where this task takes one"):
            read(content, "a.jsonl")


@pytest.mark.parametrize("target", ["single_label", "multi_label"])
@pytest.mark.parametrize("cell", ['{"a": true, "b": false}', '{"choices": ["a", "b"', '[["a"], ["b"]]'])
def test_no_other_object_becomes_a_label(read, cell, target):
    with pytest.raises(DataError, match="row 2: the label is a nested value"):
        read(delimited([{"text": "x", "label": cell}]), target=target)


def test_labels_that_only_look_joined_stay_whole(read):
    labels = ["FOOD#PRICE", "C#", "C", "#urgent", "(none)", "a+b"]
    assert read(delimited([{"text": "x", "label": one} for one in labels])).rows["label"] == labels
    assert read("text,label\nx,a#b\ny,a\n", exact_labels=True).rows["label"] == ["a#b", "a"]
    rows = [("x", ["C#", "Java"]), ("y", ["fees, rates"])]
    for name in ("doccano.csv", "label-studio.csv"):
        assert pairs(read(WRITERS[name](rows, False), name, target="multi_label")) == rows


def test_label_studio_learns_only_what_annotators_stand_by(read):
    tasks = [
        studio_task("cancelled", choices("a", was_cancelled=True)),
        studio_task("rejected", choices("a", last_action="rejected")),
        studio_task("untouched") | {"predictions": [choices("a")], "drafts": [choices("a")]},
        studio_task("majority", choices("a"), choices("b"), choices("b"), choices("a", was_cancelled=True)),
        studio_task("tie", choices("a"), choices("b")),
        studio_task("truth", choices("a"), choices("a"), choices("c", ground_truth=True), label="imported"),
    ]
    result = read(json.dumps(tasks), "a.json")
    assert pairs(result) == [("majority", "b"), ("truth", "c")]
    assert result.notes == [
        "a.json: read as an export of Label Studio, with the answers to 'verdict'.",
        "a.json: skipped cancelled or rejected tasks (2; the first is row 1).",
        "a.json: skipped rows that nobody annotated (1; the first is row 3).",
        "a.json: skipped rows on which the annotators are evenly split (1; the first is row 5).",
    ]
    assert pairs(read(json.dumps(tasks[-1]), "a.json", label_column="label")) == [("truth", "imported")]


@pytest.mark.parametrize("annotations", [1, ["a"], [{"result": 1}]])
def test_a_damaged_task_is_named(read, annotations):
    tasks = [studio_task("x", choices("a")), studio_task("y") | {"annotations": annotations}]
    with pytest.raises(DataError, match="row 2: `annotations` is not a list"):
        read(json.dumps(tasks), "a.json")


def test_label_studios_rows_of_one_task_are_one_example(read):
    rows = [row | {"id": 1} for row in studio_rows([("x", "a"), ("x", "b"), ("x", "b")], False)]
    untouched = {"id": 2, "text": "y", "annotator": "", "annotation_id": None}
    assert pairs(read(delimited([*rows, untouched]), target="multi_label")) == [("x", ["b"])]


def test_each_model_takes_the_question_that_fits_it(read):
    spans = studio_annotation([{"start": 0, "end": 4, "text": "Rome", "labels": ["city"]}], "places")
    results = [*spans["result"], *choices("a")["result"], {"type": "relation", "from_id": "1", "to_id": "2"}]
    content = json.dumps([studio_task("Rome", {"result": results})])
    assert pairs(read(content, "a.json")) == [("Rome", "a")]
    assert pairs(read(content, "a.json", target="tags")) == [(["Rome"], ["B-city"])]
    content = json.dumps([studio_task("Rome", {"result": results + choices("b", question="mood")["result"]})])
    with pytest.raises(DataError, match=r"'places', 'verdict', 'mood'\. Choose one with --label-column"):
        read(content, "a.json")
    assert pairs(read(content, "a.json", label_column="mood")) == [("Rome", "b")]


def test_ratings_are_averaged_and_written_answers_are_read(read):
    rated = studio_task("x", studio_annotation([{"rating": 2}]), studio_annotation([{"rating": 5}]))
    assert pairs(read(json.dumps([rated]), "a.json", target="regression")) == [("x", 3.5)]
    written = studio_task("x", studio_annotation([{"text": ["y"]}]))
    assert pairs(read(json.dumps([written]), "a.json", target="text_to_text")) == [("x", "y")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("keys", [("text", "label", "answer"), ("text", "label", "answer", "_task_hash")])
@pytest.mark.parametrize("training", [True, False])
def test_prodigys_rejected_and_ignored_rows_are_no_examples(read, name, keys, training):
    tasks = [prodigy_task(answer, answer, label="a") for answer in ("reject", "accept", "ignore")]
    records = [{key: task[key] for key in keys} for task in tasks]
    result = read(delimited(records) if name == "a.csv" else json_lines(records), name, training=training)
    assert pairs(result) == [("accept", "a")]
    assert "whose answer is reject (1;" in result.notes[1] and "whose answer is ignore (1;" in result.notes[2]


def test_an_answer_that_prodigy_never_gives_is_not_guessed(read):
    with pytest.raises(DataError, match="row 1: the answer is 'yes'"):
        read(json.dumps(prodigy_task("x", "yes", label="a")), "a.jsonl")


def test_a_retyped_header_changes_nothing(read):
    assert pairs(read("Text,Label,Answer\nx,a,Reject\ny,a,Accept\n")) == [("y", "a")]
    assert pairs(read('Text,Mood,Annotator,Annotation Id,\nx,"a, b",1,1,\n', target="multi_label")) == [("x", ["a, b"])]


def test_prodigys_decisions_on_one_text_make_one_example(read):
    decisions = [("x", "a", "accept"), ("y", "a", "reject"), ("x", "b", "accept"), ("x", "c", "reject")]
    content = json_lines(prodigy_task(text, answer, label=label) for text, label, answer in decisions)
    assert pairs(read(content, "a.jsonl", target="multi_label")) == [("x", ["a", "b"])]


def test_prodigys_answer_can_be_the_label(read):
    content = json_lines(prodigy_task(answer[0], answer, label="a") for answer in ("accept", "reject", "ignore"))
    assert pairs(read(content, "a.jsonl", label_column="answer")) == [("a", "accept"), ("r", "reject")]
    assert pairs(read(content, "a.jsonl", target="text")) == [("a",)]
    assert pairs(read("text,label,answer\nx,a,reject it\n")) == [("x", "a")]


def test_prodigys_numbered_options_give_their_names(read):
    task = prodigy_task("x", accept=[2], options=[{"id": 1, "text": "sad"}, {"id": 2, "text": "glad"}])
    assert pairs(read(json.dumps(task), "a.jsonl")) == [("x", "glad")]


def test_a_decision_on_one_entity_is_no_annotated_text(read):
    task = prodigy_task("Rome or Oslo", _view_id="ner", spans=[{"start": 0, "end": 4, "label": "city"}])
    with pytest.raises(DataError, match="row 1: a binary decision on one entity"):
        read(json.dumps(task), "a.jsonl", target="tags")


def test_argilla_learns_only_submitted_responses(read):
    rows = [
        argilla_row("discarded", ["a"], ["discarded"]),
        argilla_row("kept", ["a", "a", "b"], ["draft", "discarded", "submitted"]),
        argilla_row("suggested", None, None),
    ]
    records = [argilla_record("draft", "a", status="pending"), argilla_record("kept", "b"), argilla_record("none")]
    old = argilla_1([("discarded", "a"), ("kept", "b"), ("none", None)], False)
    old[0]["status"] = "Discarded"
    for content, name in [
        *((parquet(rows), "a.parquet"), (delimited(rows), "a.csv")),
        *((json.dumps(records), "a.json"), (parquet(old), "old.parquet")),
    ]:
        result = read(content, name)
        assert pairs(result) == [("kept", "b")]
        assert "discarded or unfinished records (1;" in result.notes[1] and "nobody annotated (1;" in result.notes[2]


def test_argillas_folder(write):
    Path("export/.argilla").mkdir(parents=True)
    write(WRITERS["argilla.json"](CLASSES, False), "export/records.json")
    assert pairs(read_examples("export", ReadOptions())) == CLASSES


def test_doccanos_documents_without_labels(read):
    content = json_lines(doccano([("x", "a"), ("y", [])], False))
    assert pairs(read(content, "a.jsonl")) == [("x", "a")]
    assert "only the approved ones (1; the first is row 2)" in read(content, "a.jsonl", target="multi_label").notes[1]
    with pytest.raises(DataError, match="Unpack it"):
        read(b"PK", "export.zip")


def test_doccanos_intents_with_slots(read):
    content = json.dumps({"id": 1, "text": "Rome", "cats": ["go"], "entities": [[0, 4, "city"]], "Comments": []})
    assert pairs(read(content, "a.jsonl")) == [("Rome", "go")]
    assert pairs(read(content, "a.jsonl", target="tags")) == [(["Rome"], ["B-city"])]


RASA = """\
nlu:
- intent: no
  examples: |
    - not [NYC](city:New York): [Rome]{"entity": "city", "role": "to"} #1

    # - retired
- synonym: New York
  examples: |
    - NYC
- intent: faq/hours
  metadata: {sentiment: neutral}
  examples:
  - text: |
      open [today][{"entity": "day"}, {"entity": "date"}] [sic]
responses:
  utter_hours: [{text: Always}]
"""


def test_rasas_markup(read):
    assert pairs(read(RASA, "nlu.yaml")) == [("not NYC: Rome #1", "no"), ("open today [sic]", "faq/hours")]
    assert read(RASA, "nlu.yaml", target="tags").rows["label"] == [
        ["O", "B-city", "O", "B-city", "O", "O"],
        ["O", "B-day", "O", "O", "O"],
    ]


def test_rasas_folder(write):
    Path("data/nlu").mkdir(parents=True)
    write("stories:\n- story: greet\n  steps:\n  - intent: hello\n", "data/stories.yml")
    for number, row in enumerate(CLASSES):
        write(WRITERS["rasa.yml"]([row], False), f"data/nlu/{number}.yml")
    assert pairs(read_examples("data", ReadOptions())) == CLASSES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RASA.replace("# - retired", "runs on"), "line 6: not an example"),
        (RASA.replace('"entity": "city"', "city"), "line 4: .* names no entity"),
        (RASA.replace("examples: |", "examples: >"), "line 3: > joins the examples"),
        ("nlu: [", "not valid YAML .*line 1"),
        ("intents: [greet]", "holds no Rasa intents"),
    ],
)
def test_bad_rasa_files_are_explained(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content, "nlu.yml")
