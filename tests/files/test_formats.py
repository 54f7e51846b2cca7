"""Every form of the same rows gives the same examples, or says what is wrong."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import datasets
import openpyxl
import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, decoding, read_examples, storage, table

ROWS = [
    ["El niño pagó 5 €, è vero", "pago"],
    ["NA", "None"],
    ["007", "007"],
    ['He said "no"; twice\nand left', "null"],
    ["None", "1"],
]
CLEAN = {"text": [text for text, _ in ROWS], "label": [label for _, label in ROWS]}
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(header=("text", "label"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows([header, *ROWS])
    return stream.getvalue()


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


FORMS = {
    "commas.csv": delimited(lineterminator="\n"),
    "crlf.CSV": delimited().replace("twice\n", "twice\r\n"),
    "semicolons.csv": delimited(delimiter=";"),
    "quoted.csv": delimited(delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": delimited(delimiter="\t"),
    "bom.csv": delimited().encode("utf-8-sig"),
    "unicode_export.txt": delimited(delimiter="\t").encode("utf-16"),
    "utf16_no_bom.csv": delimited().encode("utf-16-le"),
    "windows.csv": delimited(delimiter=";").encode("cp1252"),
    "title.csv": "Tickets, March\n\n" + delimited(),
    "title_and_semicolons.csv": "sep=;\nTickets, March, all;\n;\n" + delimited(delimiter=";"),
    "header_case.csv": delimited([" TEXT ", "Label "]),
    "other_names.csv": delimited(["Message", "Intent"]),
    "empty_rows.csv": delimited() + "\n,\n  \n",
    "joined.csv": delimited() + "text,label\n",
    "decomposed.csv": delimited().replace("ñ", "n\u0303"),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "book.xlsx": workbook(
        cover=[["Notes", "by", "us"]], rows=[["Tickets"], [], ["Text", "Label"], *ROWS[:-1], ["None", 1.0]]
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_rows(read, name):
    assert read(FORMS[name], name).rows.to_dict() == CLEAN


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_class_labels_are_read_by_name(save):
    rows = datasets.Dataset.from_dict(CLEAN).class_encode_column("label")
    getattr(rows, save)("rows.parquet")
    assert read_examples("rows.parquet", ReadOptions(), known_labels=["a", "b"]).rows.to_dict() == CLEAN


def test_splits_follow_the_flag_then_the_default():
    splits = {name: datasets.Dataset.from_dict({"text": [name], "label": ["a"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert read_examples("saved", ReadOptions(), default_split="test").rows[0]["text"] == "test"
    assert read_examples("saved", ReadOptions(split="train"), default_split="test").rows[0]["text"] == "train"
    with pytest.raises(DataError, match=r"no split 'dev'\. Choose one of 'train', 'test'"):
        read_examples("saved", ReadOptions(split="dev"))


def test_two_sheets_of_rows_need_a_choice(read):
    book = workbook(May=[["text", "label"], ["a", "b"]], June=[["text", "label"], ["c", "d"]])
    with pytest.raises(DataError, match="'May', 'June' with --split"):
        read(book, "book.xlsx")
    assert read(book, "book.xlsx", split="june").rows.to_list() == [{"text": "c", "label": "d"}]


def test_a_hub_data_set_is_loaded_outside_the_cache(monkeypatch, tmp_path):
    def load_dataset(name, subset, cache_dir):
        assert (name, subset, Path(cache_dir).parent) == ("shop/tickets", "es", tmp_path / "temporary")
        return datasets.DatasetDict(train=datasets.Dataset.from_dict(CLEAN))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_examples("shop/tickets", ReadOptions(subset="es")).rows.to_dict() == CLEAN


@pytest.mark.parametrize("source", ["trian.csv", "data/trian.csv", "photos", "temporary/photos", "./a/b", "a/b/c", ""])
def test_a_mistyped_path_does_not_go_to_the_hub(monkeypatch, source):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("asked the Hub"))
    with pytest.raises(DataError, match="no such file"):
        read_examples(source, ReadOptions())


@pytest.mark.parametrize("text", ["ñ", "è", "5 €", "mañana", "it’s", "Größe"])
def test_short_western_text_keeps_its_code_page(read, text):
    result = read(f"text,label\n{text},a\n".encode("cp1252"))
    assert result.rows[0]["text"] == text
    assert "cp1252" in result.notes[0]


def test_the_encoding_can_be_named(read):
    assert read("text,label\nПривет,a\n".encode("cp1251"), encoding="cp1251").rows[0]["text"] == "Привет"
    with pytest.raises(DataError, match="unknown --encoding"):
        read("text,label\na,b\n", encoding="klingon")


@pytest.mark.parametrize("start", ["text,label\n" + "plain,a\n" * 20, "text,label\n" + "€€€€€€,a\n" * 20])
@pytest.mark.parametrize("sample_bytes", [99, 100, 101])
def test_utf8_is_not_misjudged_from_its_start(read, monkeypatch, start, sample_bytes):
    monkeypatch.setattr(decoding, "ENCODING_SAMPLE_BYTES", sample_bytes)
    result = read(start + "café,a\n")
    assert (result.rows[-1]["text"], result.notes) == ("café", [])


def test_half_an_emoji_in_json_is_replaced(read):
    assert read('{"text": "cut \\ud83d", "label": "a"}', "rows.jsonl").rows[0]["text"] == "cut ?"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv has no rows"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.csv", "text,label\n", "a.csv has no rows"),
        ("a.csv", "text,label\nhi,a\n\nho, \n", "a.csv, row 4: the label is missing"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "label": 1}', "a.jsonl, row 1: the label is missing"),
        ("a.json", '[{"text": "a", "label": NaN}]', "row 1: the label is missing"),
        ("a.csv", "text,notes\nhi,a\n", "columns are 'text', 'notes'.*--label-column"),
        ("a.csv", "Anfrage;Art\nja, nein, doch;question\n", "columns are 'Anfrage', 'Art'.*--text-column"),
        ("a.csv", "text,intent,topic\nhi,a,b\n", "several possible label columns: 'intent', 'topic'"),
        ("a.csv", "text,label\nhi, there,a\n", "row 2: 3 cells under a header of 2"),
        ("a.csv", 'text,label\n"hi,a\nho,b\n"hu",c\n', "row 2: not valid CSV"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.json", "[1]", "row 1: not an object"),
        ("a.json", '[{"text": ["a"], "label": "b"}]', "row 1: the text is a list"),
        ("a.xlsx", "text,label", "not a readable workbook"),
        ("a.parquet", "text,label", "not a readable Parquet file"),
        ("a.csv", workbook(), "--encoding"),
        ("a.pdf", "text,label", ".pdf files cannot be read"),
    ],
    ids=lambda value: "binary" if isinstance(value, bytes) else None,
)
def test_bad_files_are_explained_and_leave_nothing_behind(read, name, content, message):
    with pytest.raises(DataError, match=message):
        read(content, name)
    assert not list(Path("temporary").iterdir())


def test_columns_can_be_named_in_any_case(read):
    result = read("text,Anfrage,Art\nx,hallo,a\n", text_column="anfrage", label_column="ART")
    assert result.rows.to_list() == [{"text": "hallo", "label": "a"}]


def test_skipped_rows_are_counted(read):
    assert read("text,label\nhi,a\n,\n\n,b\nho,\n", training=False).notes == [
        "rows.csv: skipped empty rows (2; the first is row 3).",
        "rows.csv: skipped rows with no text (1; the first is row 5).",
        "rows.csv: skipped rows with no label (1; the first is row 6).",
    ]


def test_long_texts_are_read_up_to_the_limit(read, monkeypatch):
    content = f"text,label\n{'a' * 200_000},b\n"
    assert len(read(content).rows[0]["text"]) == 200_000
    monkeypatch.setattr(table, "MAX_FIELD_CHARACTERS", 1000)
    with pytest.raises(DataError, match="row 2: the text is over the limit"):
        read(content)


def test_a_small_file_leaves_no_copy(read):
    assert len(read(delimited()).rows) == len(ROWS)
    assert not list(Path("temporary").iterdir())


def test_a_big_file_is_mapped_until_exit_and_needs_no_torch(write, tmp_path, monkeypatch):
    script = f"""
import sys
from hf_incremental.files import ReadOptions, read_examples
sys.modules[{storage.__name__!r}].IN_MEMORY_BYTES = 0
rows = read_examples({write(delimited())!r}, ReadOptions()).rows
assert not {{"torch", "transformers"}} & set(sys.modules)
print(rows.map(lambda row: row).cache_files[0]["filename"])
"""
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("PYTHONPATH", str(Path(storage.__file__).parents[2]))
    mapped = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert Path(mapped).is_relative_to(tmp_path / "temporary")
    assert not list(Path("temporary").iterdir())
