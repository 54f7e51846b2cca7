"""CPU time and peak memory of reading large files, each in a process of its own. Needs Linux or macOS."""

import argparse
import csv
import json
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

FORMATS = ["csv", "jsonl", "parquet"]


def write_files(stem: Path, rows: int) -> None:
    """Texts of 12 made-up words, with 77 labels. The Parquet file has pyarrow's default row groups."""
    import pyarrow.csv
    import pyarrow.parquet

    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnñopé", k=5)) for _ in range(20_000)]
    with (
        stem.with_suffix(".csv").open("w", encoding="utf-8", newline="") as table,
        stem.with_suffix(".jsonl").open("w", encoding="utf-8") as lines,
    ):
        writer = csv.writer(table)
        writer.writerow(["text", "label"])
        for _ in range(rows):
            row = {"text": " ".join(chance.choices(words, k=12)), "label": chance.choice(words[:77])}
            writer.writerow(row.values())
            print(json.dumps(row, ensure_ascii=False), file=lines)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(stem.with_suffix(".csv")), stem.with_suffix(".parquet"))


def measure(path: Path, rows: int, predicting: bool) -> str:
    """The time leaves the imports out, and the memory counts them."""
    from hf_incremental.files import PredictionWriter, ReadOptions, read_examples, stream_inputs

    start, read = time.process_time(), 0
    if predicting:
        with stream_inputs(str(path), ReadOptions()) as chunks, Path(os.devnull).open("w", encoding="utf-8") as output:
            writer = PredictionWriter(output, chunks.columns)
            for chunk in chunks:
                writer.write(chunk, ["label"] * len(chunk.inputs), [0.5] * len(chunk.inputs))
                read += len(chunk.inputs)
    else:
        read = len(read_examples(str(path), ReadOptions()).rows)
    seconds = time.process_time() - start
    if read != rows:
        raise RuntimeError(f"{path}: read {read} of {rows} rows")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{seconds:.1f} s, {peak:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    print("| Format | Rows | File | Reading to train | Reading and writing to predict |\n|---|---|---|---|---|")
    # A child inherits its parent's peak, so the parent imports and writes nothing large.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for rows in arguments.rows:
            pool.submit(write_files, stem := Path(folder, "rows"), rows).result()
            for name in arguments.formats:
                path = stem.with_suffix(f".{name}")
                figures = [pool.submit(measure, path, rows, predicting).result() for predicting in (False, True)]
                print(f"| {name} | {rows:,} | {path.stat().st_size / 1e6:.0f} MB | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
