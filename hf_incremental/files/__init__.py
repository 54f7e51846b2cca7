"""Users' files in, predictions out. Nothing here knows of models."""

from hf_incremental.files.examples import LoadedRows, read_examples
from hf_incremental.files.inputs import Chunk, InputStream, stream_inputs
from hf_incremental.files.media import decode_audio, open_image
from hf_incremental.files.predictions import PredictionWriter
from hf_incremental.read_options import ReadOptions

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
