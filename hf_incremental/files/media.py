"""Decode the cells of image and audio columns."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hf_incremental.errors import DataError


def open_image(cell: Mapping[str, Any] | Image.Image) -> Image.Image:
    """An image cell, decoded or not, as an upright RGB image."""
    try:
        if isinstance(cell, Image.Image):
            return _rgb(cell)
        with Image.open(_content(cell)) as image:
            return _rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"not a readable image ({error}). Replace or remove it.") from None


def _rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow's conversion clips at 255, which turns a 16-bit scan white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # Transparent pixels are usually stored as black, which would hide a black drawing.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_audio(cell: Mapping[str, Any], sampling_rate: int | None) -> NDArray[np.float32]:
    """An audio cell as mono samples at `sampling_rate`, or at its own rate if that is None."""
    try:
        channels, rate = soundfile.read(_content(cell), dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        raise DataError(f"not readable audio ({error}). Convert it to WAV, FLAC, Ogg or MP3.") from None
    if not len(channels):
        raise DataError(f"the audio {cell.get('path') or 'cell'} has no samples. Replace or remove it.")
    samples: NDArray[np.float32] = channels.mean(axis=1)
    if sampling_rate in (None, rate):
        return samples
    # Imported late: it is slow to load, and only audio needs it.
    from scipy.signal import resample_poly

    return resample_poly(samples, sampling_rate, rate).astype(np.float32)


def _content(cell: Mapping[str, Any]) -> io.BytesIO | str:
    return io.BytesIO(cell["bytes"]) if cell.get("bytes") else cell.get("path") or ""
