"""Tell what kind of source a name stands for, and open it."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from hf_incremental.errors import DataError
from hf_incremental.files import conll, folders, json_files, running_text, text_files, workbooks
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.exports import argilla, rasa
from hf_incremental.files.table import Request, Table

ARCHIVES = (".gz", ".zip")
TEXT_READERS = {
    ".csv": text_files.read_delimited,
    **dict.fromkeys([".tsv", ".tab"], text_files.read_tabbed),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_files.read_json),
    **dict.fromkeys(running_text.SUFFIXES, text_files.read_plain),
    **dict.fromkeys(conll.SUFFIXES, conll.read_conll),
    **dict.fromkeys(rasa.SUFFIXES, rasa.read_yaml),
    "": text_files.read_unnamed,
}
BINARY_READERS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], workbooks.read_workbook),
    **dict.fromkeys([".parquet", ".pq"], lambda path, request: _data_sets().read_parquet(path, request)),
    **dict.fromkeys(folders.MODALITIES, folders.read_media_file),
}


@contextmanager
def open_table(source: str, request: Request) -> Iterator[Table]:
    with ExitStack() as stack:
        try:
            table = _open(source, request, stack)
        except OSError as error:
            raise DataError(f"{source} cannot be read ({error}). Check the path and its permissions.") from None
        if not table.columns:
            raise DataError(f"{table.name} has no rows. Check that it is the right file, and that it was saved.")
        options = request.options
        for chosen in (options.text_column, options.text_pair_column, options.label_column):
            if chosen and chosen not in table.columns and chosen.partition(".")[0] in table.columns:
                _add_nested_column(table, chosen)
        yield table


def _add_nested_column(table: Table, name: str) -> None:
    """A name such as translation.en stands for a key inside the cells of a column."""
    column, *keys = name.split(".")
    index = table.columns.index(column)

    def value(cell: Any) -> Any:
        for key in keys:
            cell = cell.get(key) if isinstance(cell, dict) else None
        return cell

    table.columns = [*table.columns, name]
    table.rows = ((number, cells and [*cells, value(cells[index])]) for number, cells in table.rows)


def _open(source: str, request: Request, stack: ExitStack) -> Table:
    if source == "-":
        return _read_text("standard input", "", sys.stdin.buffer, request, stack)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not source or not path.exists():
        if _could_be_hub_id(source):
            return _data_sets().read_hub(source, request)
        raise DataError(
            f"{source}: no such file or folder. Check the path and its permissions; a Hub data set is written "
            "owner/name."
        )
    if (path / ".argilla").is_dir() and (path / argilla.RECORDS).is_file():
        return _open(str(path / argilla.RECORDS), request, stack)
    if path.is_dir():
        saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
        return _data_sets().read_saved(path, request) if saved else folders.read_folder(path, request)
    if suffix in BINARY_READERS:
        return BINARY_READERS[suffix](path, request)
    if suffix in TEXT_READERS:
        return _read_text(source, suffix, stack.enter_context(path.open("rb")), request, stack)
    if suffix in ARCHIVES:
        raise DataError(f"{source}: {suffix} files cannot be read. Unpack it, and name the file inside.")
    raise DataError(
        f"{source}: {suffix} files cannot be read. Use .csv, .tsv, .xlsx, .json, .jsonl, .parquet, .conll or .txt."
    )


def _data_sets() -> ModuleType:
    """On demand, since `datasets` is slow to import."""
    return import_module("hf_incremental.files.data_sets")


def _could_be_hub_id(source: str) -> bool:
    """A mistyped path must not be sent to the Hub."""
    path = Path(source)
    file_suffixes = {*TEXT_READERS, *BINARY_READERS, *ARCHIVES} - {""}
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
        and path.suffix.lower() not in file_suffixes
        and not path.parent.exists()
    )


def _read_text(name: str, suffix: str, stream: IO[bytes], request: Request, stack: ExitStack) -> Table:
    if not suffix:
        # A pipe cannot be read twice. The copy has no name, so it cannot outlive the process.
        pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, stream)
        stream.seek(0)
    file = TextFile(name, stream, request.options.encoding)
    table = TEXT_READERS[suffix](file, request)
    table.notes += file.notes
    return table
