"""Images and recordings without what their files say besides: places, names, devices, thumbnails."""

import io

import soundfile
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from hf_incremental.errors import DataError

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_EXACT_AUDIO = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")


def without_metadata(kind: str, content: bytes) -> bytes:
    """`kind` is "image" or "audio"."""
    try:
        return _image(content) if kind == "image" else _audio(content)
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        raise DataError(
            f"A row's {kind} file cannot be stored without its metadata ({error}). Convert the files to a common "
            "format, or set `replay` to 'none'."
        ) from None


def _image(content: bytes) -> bytes:
    file = io.BytesIO()
    with Image.open(io.BytesIO(content)) as image:
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            # On its own grid and with its own tables, a JPEG hardly changes, and stays as small.
            turn, exif = image.getexif().get(ExifTags.Base.Orientation), Image.Exif()
            exif.update({ExifTags.Base.Orientation: turn} if turn in range(2, 9) else {})
            tables = {"qtables": image.quantization, "subsampling": JpegImagePlugin.get_sampling(image)}
            _bare(image).save(file, "JPEG", exif=exif if len(exif) else b"", **tables)
        else:
            _bare(ImageOps.exif_transpose(image) or image).save(file, "PNG" if image.mode in _PNG_MODES else "TIFF")
    return file.getvalue()


def _bare(image: Image.Image) -> Image.Image:
    pixels = image.copy()
    pixels.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return pixels


def _audio(content: bytes) -> bytes:
    file = io.BytesIO()
    with soundfile.SoundFile(io.BytesIO(content)) as sound:
        subtype = sound.subtype if sound.subtype in _EXACT_AUDIO else "PCM_16"
        soundfile.write(file, sound.read(), sound.samplerate, subtype, format="WAV")
    return file.getvalue()
