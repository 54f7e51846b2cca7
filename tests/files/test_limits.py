"""What reading may cost: sizes, memory, copies and network requests."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import pytest

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, json_files, read_examples, storage, stream_inputs, table

LINES = {
    "rows.csv": lambda text: f"{text},label\n",
    "rows.jsonl": lambda text: json.dumps({"text": text, "label": "a"}) + "\n",
}


@pytest.mark.parametrize("name", LINES)
def test_long_texts_are_read_up_to_the_limit(read, name):
    start, longest = LINES[name]("text"), "a" * table.MAX_FIELD_CHARACTERS
    assert read(start + LINES[name](longest), name).rows[-1]["text"] == longest
    with pytest.raises(DataError, match=r"row 2: .* over the limit of 10,000,000 characters"):
        read(start + LINES[name](longest + "a"), name)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [("a.json", "[\n" * 60, "a JSON document"), ("a.xlsx", "x" * 101, "a workbook"), ("a.csv", "x" * 101, "a line")],
)
def test_what_is_loaded_whole_is_refused_before_it_is_parsed(read, monkeypatch, name, content, kind):
    monkeypatch.setattr(table, "MAX_WHOLE_BYTES", 100)
    with pytest.raises(DataError, match=f"{name}: {kind} is loaded whole"):
        read(content, name)
    assert len(read(LINES["rows.jsonl"]("a") * 20, "lines.json").rows) == 20


def test_ids_as_keys_are_refused(read, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_KEYS", 5)
    with pytest.raises(DataError, match="row 6: over the limit of 5 keys"):
        read("\n".join(json.dumps({number: "a"}) for number in range(9)), "a.jsonl")


@pytest.mark.parametrize("save", ["to_csv", "to_json", "to_parquet"])
def test_rows_are_not_all_held_in_memory(monkeypatch, save):
    monkeypatch.setattr(storage, "BATCH_ROWS", 50)
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 0)
    name = "rows." + save.removeprefix("to_")
    getattr(datasets.Dataset.from_dict({"text": ["word " * 400] * 4000, "label": ["a"] * 4000}), save)(name)
    options = ReadOptions(encoding="utf-8")
    tracemalloc.start()
    try:
        assert len(read_examples(name, options).rows) == 4000
        assert sum(len(chunk.inputs) for chunk in stream_inputs(name, options, chunk_rows=50)) == 4000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4000 * 2000 / 3


def test_a_small_file_leaves_no_copy(read):
    assert len(read("text,label\na,b\n").rows) == 1
    assert not list(Path("temporary").iterdir())


def test_big_files_need_no_network_and_no_torch_and_are_mapped_until_exit(tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["a"], "label": ["b"]})
    sources = {"a.csv": rows.to_csv, "a.jsonl": rows.to_json, "a.parquet": rows.to_parquet, "a/b": rows.save_to_disk}
    for name, save in sources.items():
        save(name)
    script = f"""
import os, sys
from hf_incremental.files import ReadOptions, read_examples, storage
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
storage.IN_MEMORY_BYTES = 0
for source in {list(sources)}:
    print(read_examples(source, ReadOptions()).rows.map(lambda row: row).cache_files[0]["filename"])
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    # Offline mode would hide a request that users' machines make.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_OFFLINE")}
    environment |= {"TMPDIR": str(tmp_path / "temporary"), "PYTHONPATH": str(Path(storage.__file__).parents[2])}
    mapped = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).splitlines()
    assert [Path(path).is_relative_to(tmp_path / "temporary") for path in mapped] == [True] * len(sources)
    assert not list(Path("temporary").iterdir())
