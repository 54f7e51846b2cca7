"""Read labelled rows into a data set."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import datasets
import pyarrow as pa

from hf_incremental.errors import DataError
from hf_incremental.files.columns import LABEL
from hf_incremental.files.inputs import InputColumn
from hf_incremental.files.labels import LabelColumn
from hf_incremental.files.regression import NumberColumn
from hf_incremental.files.scratch import scratch_folder
from hf_incremental.files.sources import open_table
from hf_incremental.files.table import Modality, Request, Table, is_empty
from hf_incremental.read_options import ReadOptions

Target = Literal["single_label", "multi_label", "regression"]

IN_MEMORY_BYTES = 32 * 2**20
BATCH_ROWS = {"text": 1000, "image": 50, "audio": 50}
FEATURES = {
    "text": datasets.Value("string"),
    "image": datasets.Image(decode=False),
    "audio": datasets.Audio(decode=False),
    "single_label": datasets.Value("string"),
    "multi_label": datasets.List(datasets.Value("string")),
    "regression": datasets.Value("float64"),
}


@dataclass
class Examples:
    """`rows` has two columns: "text", "image" or "audio", and "label". `notes` are lines for the summary."""

    rows: datasets.Dataset
    notes: list[str]

    @property
    def modality(self) -> Modality:
        return self.rows.column_names[0]


def read_examples(
    source: str,
    options: ReadOptions,
    *,
    known_labels: Sequence[str] = (),
    target: Target = "single_label",
    default_split: str = "train",
    training: bool = True,
) -> Examples:
    """Read a file, a folder or a Hub data set. `known_labels` are the model's labels, in id order.

    With `training`, a row without a label is an error. Without it, such rows are skipped, and they and the labels
    that the model does not know are counted in the notes.
    """
    with open_table(source, Request(options, default_split, labelled=True)) as table:
        inputs = InputColumn(table, options)
        targets = (
            NumberColumn(table.name)
            if target == "regression"
            else LabelColumn(table.name, known_labels, options, multiple=target == "multi_label")
        )
        pairs = _pairs(table, inputs, targets, options, training)
        schema = datasets.Features({inputs.modality: FEATURES[inputs.modality], "label": FEATURES[target]}).arrow_schema
        folder = scratch_folder()
        try:
            path = _write(folder / "read.arrow", schema, _batches(pairs, schema))
            notes = table.notes + inputs.notes("skipped")
            if isinstance(targets, NumberColumn):
                targets.check_decimal_marks()
            else:
                labels, label_notes = targets.settle(training, table.declares_labels or bool(options.label_column))
                path = _write(folder / "rows.arrow", schema, _renamed(path, labels))
                notes += label_notes
            small = path.stat().st_size <= IN_MEMORY_BYTES
            rows = datasets.Dataset.from_file(str(path), in_memory=small)
            if not len(rows):
                problem = (
                    f"{table.name} has no rows with both {inputs.modality} and a label. Check the file and its columns."
                )
                raise DataError(" ".join([problem, *notes]))
        except BaseException:
            shutil.rmtree(folder)
            raise
    if small:
        shutil.rmtree(folder)
    return Examples(rows, notes)


def _pairs(
    table: Table, inputs: InputColumn, targets: LabelColumn | NumberColumn, options: ReadOptions, training: bool
) -> Iterator[tuple[Any, Any]]:
    index = LABEL.find(table, options.label_column)
    if index == inputs.index:
        raise DataError(
            f"{table.name}: {table.columns[index]!r} cannot be both the input and the label. "
            "Name two columns with --text-column and --label-column."
        )
    hint = " Write [] where no label applies." if isinstance(targets, LabelColumn) and targets.multiple else ""
    for number, cells in table.rows:
        if (value := inputs.read(number, cells)) is None:
            continue
        if cells == table.columns:
            # Left behind when exports are joined end to end.
            inputs.skip("repeated headers", f"row {number}")
        elif not is_empty(cells[index]):
            yield value, targets.read(number, cells[index])
        elif training:
            raise DataError(
                f"{table.name}, row {number}: the label is missing (column {table.columns[index]!r}). "
                "Fill it in, or delete the row." + hint
            )
        else:
            inputs.skip("rows with no label", f"row {number}")


def _batches(pairs: Iterator[tuple[Any, Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    while batch := list(islice(pairs, BATCH_ROWS[schema.names[0]])):
        yield pa.record_batch(list(map(list, zip(*batch, strict=True))), schema=schema)


def _renamed(path: Path, labels: dict[str, str]) -> Iterator[pa.RecordBatch]:
    """The batches in `path`, which is then deleted, with each spelling replaced by its label."""
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            renamed = [
                labels[cell] if isinstance(cell, str) else list(dict.fromkeys(labels[item] for item in cell))
                for cell in batch["label"].to_pylist()
            ]
            yield pa.record_batch([batch[0], renamed], schema=batch.schema)
    path.unlink()


def _write(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Path:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path
