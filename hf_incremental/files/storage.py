"""Hold rows that were read in memory if they are few, and in a mapped file if they are many."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hf_incremental.files.scratch import scratch_folder

IN_MEMORY_BYTES = 32 * 2**20
BATCH_ROWS, MEDIA_BATCH_ROWS = 1000, 50

Rename = Callable[[Any], Any]


def store(
    rows: Iterator[dict[str, Any]], features: datasets.Features, settle: Callable[[], Rename | None]
) -> datasets.Dataset:
    """`settle` is called after the last row, and may return a function that rewrites each label."""
    schema = features.arrow_schema
    size = MEDIA_BATCH_ROWS if {"image", "audio"} & set(features) else BATCH_ROWS
    batches = (pa.RecordBatch.from_pylist(batch, schema) for batch in iter(lambda: list(islice(rows, size)), []))
    folder = scratch_folder()
    mapped = False
    try:
        path = _write(folder / "read.arrow", schema, batches)
        if rename := settle():
            path = _write(folder / "rows.arrow", schema, _renamed(path, rename))
        mapped = path.stat().st_size > IN_MEMORY_BYTES
        return datasets.Dataset.from_file(str(path), in_memory=not mapped)
    finally:
        if not mapped:
            shutil.rmtree(folder)


def _renamed(path: Path, rename: Rename) -> Iterator[pa.RecordBatch]:
    """The batches in `path`, which is then deleted. The labels are the last column."""
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            labels = list(map(rename, batch["label"].to_pylist()))
            yield pa.record_batch([*batch.columns[:-1], labels], schema=batch.schema)
    path.unlink()


def _write(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Path:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path
