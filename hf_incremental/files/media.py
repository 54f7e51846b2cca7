"""Decode the cells of image and audio columns."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

from hf_incremental.errors import DataError


def open_image(cell: Mapping[str, Any] | Image.Image) -> Image.Image:
    """An image cell, decoded or not, as an upright RGB image."""
    try:
        if isinstance(cell, Image.Image):
            return _rgb(cell)
        with Image.open(_content(cell)) as image:
            return _rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{_name(cell)} is not a readable image ({error}). Replace or remove it.") from None


def _rgb(image: Image.Image) -> Image.Image:
    # Pillow reads a TIFF's unsigned 32-bit values as signed.
    unsigned = image.mode == "I" and isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLEFORMAT, (1,)) == (1,)
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        image = Image.fromarray(_eight_bits(values.view(np.uint32) if unsigned else values))
    if image.has_transparency_data:
        # Transparent pixels are usually stored as black, which would hide a black drawing.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Pillow's conversion clips to 0 to 255, which turns a 16-bit scan white and a float image black."""
    low, high, is_float = float(values.min()), float(values.max()), values.dtype.kind == "f"
    if not np.isfinite([low, high]).all():
        raise ValueError("some pixels are NaN or infinite")
    if low >= 0 and high <= 1 and is_float:
        return np.rint(values * 255).astype(np.uint8)
    if low >= 0 and high <= 255 and not is_float:
        return values.astype(np.uint8)
    # The file does not say what white is. A usual range serves unless the picture would be all but black in it.
    for levels in (2**8, 2**16, 2**31, 2**32):
        if low >= 0 and levels / 16 <= high < levels:
            return (values // (levels // 256)).astype(np.uint8)
    black = min(low, 0)
    return np.rint((values.astype(np.float64) - black) / ((high - black) or 1) * 255).astype(np.uint8)


def decode_audio(cell: Mapping[str, Any], sampling_rate: int | None) -> NDArray[np.float32]:
    """An audio cell as mono samples at `sampling_rate`, or at its own rate if that is None."""
    try:
        channels, rate = soundfile.read(_content(cell), dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        raise DataError(
            f"{_name(cell)} is not readable audio ({error}). Convert it to WAV, FLAC, Ogg or MP3."
        ) from None
    if not len(channels):
        raise DataError(f"{_name(cell)} has no samples. Replace or remove it.")
    if not np.isfinite(channels).all():
        raise DataError(f"{_name(cell)} has samples that are NaN or infinite. Replace or remove it.")
    samples: NDArray[np.float32] = channels.mean(axis=1)
    if sampling_rate in (None, rate):
        return samples
    # Imported late: it is slow to load, and only audio needs it.
    from scipy.signal import resample_poly

    return resample_poly(samples, sampling_rate, rate).astype(np.float32)


def _name(cell: Mapping[str, Any] | Image.Image) -> str:
    return (getattr(cell, "filename", "") if isinstance(cell, Image.Image) else cell.get("path")) or "A cell"


def _content(cell: Mapping[str, Any]) -> io.BytesIO | str:
    return io.BytesIO(cell["bytes"]) if cell.get("bytes") else cell.get("path") or ""
