import io
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from PIL import Image

from hf_incremental.errors import DataError
from hf_incremental.files import ReadOptions, decode_audio, open_image, read_examples, stream_inputs


def png(image=None, **options):
    stream = io.BytesIO()
    (image or Image.effect_noise((32, 16), 50)).save(stream, "PNG", **options)
    return stream.getvalue()


def wav(seconds=1):
    """A 440 Hz tone on the left channel only, at 44.1 kHz."""
    tone = 0.8 * np.sin(2 * np.pi * 440 * np.arange(44_100 * seconds) / 44_100)
    stream = io.BytesIO()
    soundfile.write(stream, np.stack([tone, 0 * tone], axis=1), 44_100, format="WAV")
    return stream.getvalue()


def folder(files):
    for name, content in files.items():
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", name).write_bytes(content)
    return "root"


def test_class_folders_ignore_system_files_and_report_the_rest():
    junk = ["cat/._a.png", ".git/a.png", "__MACOSX/cat/a.png", "cat/Thumbs.db", ".DS_Store"]
    files = {"cat/a.png": png(), "dog/2024/b.PNG": png(), "dog/cut.png": png()[:99], "dog/notes.txt": b""}
    result = read_examples(folder(files | dict.fromkeys(junk, png())), ReadOptions())
    assert (result.modality, result.rows["label"]) == ("image", ["cat", "dog"])
    assert open_image(result.rows[0]["image"]).size == (32, 16)
    assert result.notes == [
        "root: skipped files that are not image files (1): 'root/dog/notes.txt'.",
        "root: skipped unreadable image files (1; the first is root/dog/cut.png).",
    ]


def test_split_folders_are_not_labels():
    files = {"train/yes/a.wav": wav(), "test/no/a.wav": wav(), "test/no/empty.wav": wav(0), "test/no/bad.mp3": b"x"}
    result = read_examples(folder(files), ReadOptions(), default_split="test")
    assert (result.modality, result.rows["label"]) == ("audio", ["no"])
    assert "unreadable audio files (2" in result.notes[-1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": png(), "cat/b.png": png()}, "no label for 'root/a.png'"),
        ({"cat/a.png": png(), "cat/a.wav": wav()}, "both images and audio"),
        ({"rows.csv": b""}, "no images or audio"),
    ],
)
def test_unclear_folders(files, message):
    with pytest.raises(DataError, match=message):
        read_examples(folder(files), ReadOptions())


def test_a_flat_folder_is_predicted_with_every_file_in_its_place():
    (chunk,) = stream_inputs(folder({"a.png": b"broken", "b.png": png()}), ReadOptions())
    assert (chunk.cells, chunk.positions) == ([["root/a.png"], ["root/b.png"]], [1])


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
@pytest.mark.parametrize("modality", ["image", "audio"])
def test_media_in_a_data_set_stays_undecoded(save, modality):
    content, feature = (png(), datasets.Image()) if modality == "image" else (wav(), datasets.Audio())
    table = pa.table({"clip": [{"bytes": content, "path": "a"}], "text": ["a caption"], "label": ["x"]})
    getattr(datasets.Dataset(table).cast_column("clip", feature), save)("rows.parquet")
    (row,) = read_examples("rows.parquet", ReadOptions()).rows
    assert (row[modality]["bytes"], row["label"]) == (content, "x")


def test_audio_is_mixed_to_mono_and_resampled():
    samples = decode_audio({"bytes": wav(), "path": None}, 16_000)
    assert (samples.shape, samples.dtype) == ((16_000,), np.float32)
    assert np.abs(np.fft.rfft(samples)).argmax() == 440
    assert samples.max() == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize(
    ("image", "pixel"),
    [(Image.new("RGBA", (1, 1)), 255), (Image.new("I;16", (1, 1), 0x8000), 128), (Image.new("L", (1, 1), 7), 7)],
)
def test_images_become_rgb_as_a_viewer_shows_them(image, pixel):
    assert open_image({"bytes": png(image)}).getpixel((0, 0)) == (pixel,) * 3


def tiff(values):
    stream = io.BytesIO()
    Image.fromarray(values.view(np.int32) if values.dtype == np.uint32 else values).save(stream, "TIFF")
    # Pillow writes only signed values, so the sample format's entry is changed.
    signed, unsigned = (b"\x53\x01\x03\x00\x01\x00\x00\x00" + code for code in (b"\x02", b"\x01"))
    return stream.getvalue().replace(signed, unsigned) if values.dtype == np.uint32 else stream.getvalue()


@pytest.mark.parametrize(
    ("kind", "white"),
    [
        *(("float32", white) for white in (1, 255, 65_535)),
        *(("int32", white) for white in (255, 65_535, 2**31 - 1)),
        ("uint32", 2**32 - 1),
    ],
)
def test_a_deep_tiff_gives_the_picture_that_8_bits_would(kind, white):
    picture = np.array([[0, 60, 150, 220]])
    seen = open_image({"bytes": tiff((picture / 255 * white).astype(kind))})
    assert np.abs(np.asarray(seen)[..., 0] - picture).max() <= 1


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("float32", [-1, -0.6, 1]),
        ("float32", [0, 0.25, 1.25]),
        ("int32", [-1000, -600, 1000]),
        ("uint16", [0, 800, 4000]),
    ],
)
def test_a_range_that_would_look_black_is_stretched(kind, values):
    assert np.asarray(open_image({"bytes": tiff(np.array([values], kind))}))[0, :, 0].tolist() == [0, 51, 255]


def test_nan_names_its_file():
    soundfile.write("gap.wav", np.array([0, np.nan, 0.5]), 16_000, "FLOAT")
    with pytest.raises(DataError, match=r"gap\.wav has samples that are NaN"):
        decode_audio({"path": "gap.wav"}, 16_000)
    with pytest.raises(DataError, match=r"gap\.tif is not a readable image .*NaN"):
        open_image({"path": "gap.tif", "bytes": tiff(np.array([[0, np.nan]], "float32"))})
    result = read_examples(folder({"a/gap.wav": Path("gap.wav").read_bytes(), "a/tone.wav": wav()}), ReadOptions())
    assert len(result.rows) == 1 and "the first is root/a/gap.wav" in result.notes[0]


def test_a_rotated_photo_is_set_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert open_image({"bytes": png(exif=exif)}).size == (16, 32)
