"""`hf-incremental predict`. With an exported folder, nothing here may import torch, Transformers or `datasets`."""

import argparse
import io
import json
from collections.abc import Callable
from dataclasses import asdict
from numbers import Integral, Real
from typing import TextIO

from tqdm import tqdm

from hf_incremental.cli.arguments import filled
from hf_incremental.cli.start import import_tuned
from hf_incremental.cli.summary import counted, tell
from hf_incremental.config import Decoding, check_range
from hf_incremental.files import Chunk, InputStream, PredictionWriter, ReadOptions, stream_inputs
from hf_incremental.files.predictions import Value
from hf_incremental.files.table import Item, cut_note
from hf_incremental.serving.decoders import Text
from hf_incremental.serving.folder import is_export
from hf_incremental.serving.prediction import Prediction
from hf_incremental.serving.predictor import Predictor, decoder_of

LISTED_GROUPS = 20
# The columns that each flag adds.
_COLUMNS: dict[str, dict[str, Callable[[Prediction], Value]]] = {
    "top_k": {
        "top_labels": lambda row: [one["label"] for one in row["top_k"]],
        "top_scores": lambda row: [one["score"] for one in row["top_k"]],
    },
    "spans": {"spans": lambda row: _json([one | {"score": round(one["score"], 6)} for one in row["spans"]])},
    "explain": {
        "important_words": lambda row: [one["word"] for one in row["words"]],
        "nearest_examples": lambda row: _json(
            [one | {"similarity": round(one["similarity"], 4)} for one in row["examples"]]
        ),
    },
}


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    if arguments.threshold is not None:
        check_range("threshold", arguments.threshold, Real, 0, 1)
    if arguments.suggest is not None:
        check_range("suggest", arguments.suggest, Integral, 1)
    decoding = filled(Decoding, arguments)
    if isinstance(results, io.TextIOWrapper):
        results.reconfigure(encoding="utf-8")
    if not is_export(arguments.model):
        import_tuned("hf_incremental.serving.torch_runtime")
    predictor = Predictor(arguments.model, base_model=arguments.base_model)
    flags = [flag for flag in (*_COLUMNS, "suggest") if getattr(arguments, flag)]
    # Refused before anything is written.
    decoder = decoder_of(predictor.runtime, *flags, *["decoding"] * (decoding != Decoding(top_k=decoding.top_k)))
    if isinstance(decoder, Text):
        flags = []
        from transformers import set_seed

        set_seed(arguments.seed)
    columns = {name: cell for flag in flags for name, cell in _COLUMNS.get(flag, {}).items()}
    options = {name: getattr(arguments, name) for name in ("threshold", *_COLUMNS)} | asdict(decoding)
    target, cut, rejected = predictor.runtime.description.file_target, 0, 0
    with stream_inputs(
        arguments.data,
        filled(ReadOptions, arguments),
        target=target,
        templated=predictor.runtime.has_chat_template and decoding.chat_template,
    ) as stream:
        suggested, groups = _suggested(predictor, stream, arguments.suggest) if arguments.suggest else (None, [])
        writer = PredictionWriter(results, stream.columns, [*columns, *["group"] * bool(suggested)])
        with tqdm(desc="Predicting", unit="row", leave=False, disable=results.isatty()) as bar:
            for chunk in [suggested] if suggested else stream:
                rows = predictor(_as_written(chunk, stream) if arguments.spans else chunk.inputs, **options)
                cells = [[cell(row) for row in rows] for cell in columns.values()] + [groups] * bool(suggested)
                writer.write(chunk, [row["label"] for row in rows], [row["score"] for row in rows], *cells)
                cut += sum("truncated" in row for row in rows)
                rejected += sum(row.get("rejected", False) for row in rows)
                bar.update(len(chunk.cells))
    tell(stream.notes + cut_note(cut))
    if rejected and not suggested:
        tell([f"Rejected as out of scope: {counted(rejected)}."])


def _as_written(chunk: Chunk, stream: InputStream) -> list[Item]:
    """Offsets count the cell's own characters, before its spaces are stripped or its accents composed."""
    pairs = zip(chunk.inputs, chunk.positions, strict=True)
    return [{"text": chunk.cells[row][stream.input_column]} if "text" in item else item for item, row in pairs]


def _suggested(predictor: Predictor, stream: InputStream, count: int) -> tuple[Chunk, list[Value]]:
    """The rows to label, and the group of each."""
    cells, inputs = list[list[str]](), list[Item]()
    for chunk in stream:
        cells += (chunk.cells[position] for position in chunk.positions)
        inputs += chunk.inputs
    found = predictor.suggest(inputs, count)
    if found.groups:
        tell([f"Rejected rows that are alike, and may deserve a new label ({len(found.groups):,} groups):"])
    for name, rows in list(found.groups.items())[:LISTED_GROUPS]:
        tell([f"  {name}: {counted(len(rows))}, such as {cells[rows[0]][stream.input_column][:80]!r}"])
    groups = {row: name for name, rows in found.groups.items() for row in rows}
    chosen = Chunk([cells[row] for row in found.rows], [inputs[row] for row in found.rows], [*range(len(found.rows))])
    return chosen, [groups.get(row) for row in found.rows]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
