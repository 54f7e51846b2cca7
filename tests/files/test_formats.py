"""Every form of the same rows gives the same examples, or says what is wrong."""

import csv
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, decoding, read_examples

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
    "columns.json": json.dumps(CLEAN),
    "pandas.json": json.dumps({column: dict(enumerate(cells)) for column, cells in CLEAN.items()}),
    "offset.xlsx": workbook(rows=[[], [None, "text", "label"], *([None, *row] for row in ROWS)]),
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


TYPES = """---
dataset_info:
  features: [{name: text, dtype: string}, {name: label, dtype: %s}, {name: weight, dtype: float64}]
---
"""


@pytest.mark.parametrize("card", ["", TYPES % "string", TYPES % "{class_label: {names: ['007', None]}}"])
def test_a_hub_data_set_keeps_its_texts_and_stays_out_of_the_cache(monkeypatch, tmp_path, card):
    """The real loader, on a folder that stands in for the repository."""
    Path("repository").mkdir()
    Path("repository/train.csv").write_text("text,label,weight\nNA,007,NA\nnull,None,\n01,007,1\n")
    Path("repository/README.md").write_text(card)

    def from_folder(load):
        def call(path, name, cache_dir, **more):
            assert (path, name, Path(cache_dir).parent) == ("shop/tickets", "default", tmp_path / "temporary")
            return load("repository", name, cache_dir=cache_dir, **more)

        return call

    for function in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, function, from_folder(getattr(datasets, function)))
    rows = read_examples("shop/tickets", ReadOptions(subset="default")).rows
    assert rows.to_dict() == {"text": ["NA", "null", "01"], "label": ["007", "None", "007"]}


@pytest.mark.parametrize("source", ["trian.csv", "data/trian.csv", "photos", "temporary/photos", "./a/b", "a/b/c", ""])
def test_a_mistyped_path_does_not_go_to_the_hub(monkeypatch, source):
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_, **__: pytest.fail("asked the Hub"))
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
        pytest.param("a.json", "[" * 100_000, "line 1: not valid JSON", id="deep"),
        ("a.xlsx", workbook(rows=[[], ["text", "label"], ["hi"]]), "sheet 'rows', row 3: the label is missing"),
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


def test_quotes_can_be_ordinary_characters(read):
    content = 'text\tlabel\n"No" he said\ta\n"open\tb\n'
    with pytest.raises(DataError, match=r"row 2.*--literal-quotes"):
        read(content, "a.tsv")
    assert read(content, "a.tsv", literal_quotes=True).rows["text"] == ['"No" he said', '"open']


def test_a_key_inside_a_column_can_be_named(read):
    content = json.dumps([{"pair": {"en": "yes", "de": "ja"}}, {"pair": None}])
    result = read(content, "a.json", target="text_to_text", text_column="pair.en", label_column="pair.de")
    assert result.rows.to_list() == [{"text": "yes", "label": "ja"}]
