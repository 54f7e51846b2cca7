"""Users' files in, predictions out. Nothing here knows of models."""

from importlib import import_module
from typing import TYPE_CHECKING

from hf_incremental.files.inputs import Chunk, InputStream, stream_inputs
from hf_incremental.files.media import decode_audio, open_image
from hf_incremental.files.predictions import PredictionWriter
from hf_incremental.read_options import ReadOptions

if TYPE_CHECKING:
    from hf_incremental.files.examples import LoadedRows, read_examples

__all__ = [
    "Chunk",
    "InputStream",
    "LoadedRows",
    "PredictionWriter",
    "ReadOptions",
    "decode_audio",
    "open_image",
    "read_examples",
    "stream_inputs",
]


def __getattr__(name: str) -> object:
    """`datasets` takes longer to import than an exported model takes to load and predict."""
    if name in ("LoadedRows", "read_examples"):
        return getattr(import_module(f"{__name__}.examples"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
