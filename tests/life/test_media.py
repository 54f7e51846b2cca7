"""Images and recordings are known by their files, and stored without their metadata."""

import io

import numpy as np
import pytest
import soundfile
import torch
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import ExifTags, Image, PngImagePlugin

from hf_incremental.checkpoint.locate import attached
from hf_incremental.files import decode_audio, open_image
from hf_incremental.files.metadata import without_metadata
from tests.trainer.test_task_types import image_model

SECRET = "Where I live"


def photo(seed, form="JPEG"):
    exif, file, text = Image.Exif(), io.BytesIO(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, SECRET
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET}
    text.add_text("Comment", SECRET)
    pixels = np.random.default_rng(seed).integers(0, 255, (3, 2, 3), np.uint8)
    image = Image.fromarray(pixels).resize((16, 24), Image.Resampling.BILINEAR)
    image.save(file, form, exif=exif.tobytes(), comment=SECRET, xmp=SECRET.encode(), pnginfo=text)
    return file.getvalue() + SECRET.encode()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_keeps_only_its_upright_pixels(form):
    stored = without_metadata("image", photo(0, form))
    ours, theirs = (np.asarray(open_image({"bytes": one}), float) for one in (stored, photo(0, form)))
    assert SECRET.encode() not in stored and ours.shape == theirs.shape
    assert np.abs(ours - theirs).mean() <= (3 if form == "JPEG" else 0)


@pytest.mark.parametrize("form", ["WAV", "FLAC", "OGG"])
def test_a_recording_keeps_only_its_samples(form):
    with soundfile.SoundFile(file := io.BytesIO(), "w", 8000, 1, format=form) as sound:
        sound.comment = SECRET
        sound.write(np.sin(np.arange(4000) / 5) / 2)
    stored = without_metadata("audio", file.getvalue())
    assert SECRET.encode() in file.getvalue() and SECRET.encode() not in stored
    np.testing.assert_allclose(*(decode_audio({"bytes": one}, None) for one in (stored, file.getvalue())), atol=1e-4)


def test_an_augmented_image_is_known_and_corrected_by_its_file(make_trainer):
    model, processor = image_model("vit")

    def augmented(batch):
        pixels = processor(batch["image"], return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels + torch.randn_like(pixels), "label": batch["label"]}

    for labels in (list("aabb"), list("cabbac")):
        cells = [{"bytes": photo(seed), "path": None} for seed in range(len(labels))]
        rows = Dataset.from_dict({"image": cells[::-1], "label": labels[::-1]}).cast_column("image", ImageFeature())
        make_trainer(model, rows.with_transform(augmented), trainer_kwargs={"processing_class": processor}).train()
    state = attached(model)
    assert [state.tasks[-1][key] for key in ("rows", "rows_known", "rows_corrected")] == [3, 3, 1]
    assert sorted(state.replay["label"]) == list("aabbcc")
    assert not any(SECRET.encode() in file for file in state.replay["image"])
