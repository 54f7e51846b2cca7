import csv
import io
import sys

import numpy as np
import pytest

from hf_incremental.files import Chunk, PredictionWriter, ReadOptions, stream_inputs


def predict(source):
    """The output for a model that predicts each text's length."""
    output = io.StringIO()
    with stream_inputs(source, ReadOptions(), chunk_rows=2) as stream:
        writer = PredictionWriter(output, stream.columns)
        for chunk in stream:
            assert len(chunk.cells) <= 2
            writer.write(chunk, [str(len(item["text"])) for item in chunk.inputs], [0.5] * len(chunk.inputs))
    return list(csv.reader(io.StringIO(output.getvalue(), newline="")))


def test_rows_keep_their_order_and_columns(write):
    assert predict(write('id;Text\n007;a\n2;\n;\n;\n4;"b\nc"\n\n')) == [
        ["id", "Text", "prediction", "score"],
        ["007", "a", "1", "0.5"],
        ["2", "", "", ""],
        ["", "", "", ""],
        ["", "", "", ""],
        ["4", "b\nc", "3", "0.5"],
    ]


def test_rows_without_a_prediction_are_counted(write):
    stream = stream_inputs(write("id,text\n1,\n2,\n3,a\n"), ReadOptions())
    assert [chunk.inputs for chunk in stream] == [[{"text": "a"}]]
    assert stream.notes == ["rows.csv: no prediction for rows with no text (2; the first is row 2)."]


def test_plain_text_is_one_text_a_line(write):
    rows = predict(write('question\n\n"a", b\r\n', "texts.txt"))
    assert [row[:2] for row in rows[1:]] == [["question", "8"], ["", ""], ['"a", b', "6"]]


def test_commas_in_a_lone_column_are_text(write):
    assert [row[0] for row in predict(write("text\nhi, question\na; b, c\n"))] == ["text", "hi, question", "a; b, c"]


@pytest.mark.parametrize(
    "content",
    ['text\n"a, b"\n', "text\tid\na, b\t1\n", '{"text": "a, b"}\n', '[\n{"text": "a, b"}]', "a, b\n"],
)
def test_standard_input(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert [(row[0], row[-2]) for row in predict("-")] == [("text", "prediction"), ("a, b", "4")]


def test_a_name_clash_loses_nothing(write):
    assert predict(write("text,score,prediction,input_prediction\na,1,2,3\n")) == [
        ["text", "input_score", "input_input_prediction", "input_prediction", "prediction", "score"],
        ["a", "1", "2", "3", "1", "0.5"],
    ]


@pytest.mark.parametrize(
    ("cell", "written"),
    [(cell, "'" + cell) for cell in ["=1+1", "+1+1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "-1\n=1"]]
    + [(cell, cell) for cell in ["-1.5", "+3", "-1e-05", "a=b", "a\r=1"]],
)
def test_no_text_becomes_a_formula(cell, written):
    output = io.StringIO()
    PredictionWriter(output, [cell]).write(Chunk([[cell]], [cell], [0]), [cell])
    rows = list(csv.reader(io.StringIO(output.getvalue(), newline="")))
    assert rows == [[written, "prediction", "score"], [written, written, ""]]


def test_several_labels_and_regression_values():
    output = io.StringIO()
    chunk = Chunk([["a"], ["b"]], ["a", "b"], [0, 1])
    PredictionWriter(output, ["text"]).write(chunk, [["x", "y"], -2.5], [np.float32([0.9, 0.75]), None])
    assert output.getvalue() == "text,prediction,score\na,x|y,0.9|0.75\nb,-2.5,\n"
