"""What an image processor does, with Pillow and NumPy alone."""

from typing import TypedDict

import numpy as np
from PIL import Image

from hf_incremental.serving.runtime import Array
from hf_incremental.types import Processor

# From this size on, ConvNeXt's processor, which ResNet shares, stretches an image and does not crop it.
_STRETCHED_FROM = 384


class ImageSettings(TypedDict):
    resize: int | list[int] | None
    """The shorter edge, or the width and the height."""
    resample: int
    crop: list[int] | None
    mean: list[float]
    std: list[float]
    """Both on the scale of 0 to 255."""


def image_settings(processor: Processor) -> ImageSettings:
    """Right for the common processors. An export's check finds the others."""

    def setting(step: str, name: str) -> dict[str, int]:
        return dict(getattr(processor, name)) if getattr(processor, step, None) else {}

    size, cut = setting("do_resize", "size"), setting("do_center_crop", "crop_size")
    edge, crop = size.get("shortest_edge"), [cut["width"], cut["height"]] if cut else None
    resize = [size["width"], size["height"]] if size.get("width") else edge
    if edge and (share := getattr(processor, "crop_pct", None)):
        resize, crop = (int(edge / share), [edge, edge]) if edge < _STRETCHED_FROM else ([edge, edge], None)
    scale = processor.rescale_factor if getattr(processor, "do_rescale", None) else 1
    moments = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", None) else (0, 1)
    mean, std = ((np.broadcast_to(values, 3) / scale).tolist() for values in moments)
    return ImageSettings(resize=resize, resample=int(processor.resample or 0), crop=crop, mean=mean, std=std)


def pixel_values(image: Image.Image, settings: ImageSettings) -> Array:
    """Of an RGB image, with the channels first."""
    if size := settings["resize"]:
        width, height = [int(size * edge / min(image.size)) for edge in image.size] if isinstance(size, int) else size
        image = image.resize((width, height), settings["resample"])
    if crop := settings["crop"]:
        left, top = (image.width - crop[0]) // 2, (image.height - crop[1]) // 2
        image = image.crop((left, top, left + crop[0], top + crop[1]))
    mean, std = np.array([settings["mean"], settings["std"]], np.float32)
    return ((np.asarray(image, np.float32) - mean) / std).transpose(2, 0, 1)
