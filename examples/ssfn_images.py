"""Teach a frozen image encoder two sets of shapes in turn. The SSFN head takes no gradient step and stores no image."""

import argparse
import random

from datasets import Dataset
from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, AutoModel, TrainingArguments, pipeline

from hf_incremental import IncrementalTrainer, attach_ssfn_head

TASKS = ({"triangle": 3, "square": 4}, {"hexagon": 6, "circle": 60})

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--images", type=int, default=20, help="of each shape")
parser.add_argument("--output", default="outputs/shapes")
options = parser.parse_args()
chance = random.Random(0)


def draw(sides: int) -> Image.Image:
    image = Image.new("RGB", (128, 128), "white")
    circle = (chance.randint(56, 72), chance.randint(56, 72), chance.randint(30, 45))
    colour = tuple(chance.choices(range(180), k=3))
    ImageDraw.Draw(image).regular_polygon(circle, sides, rotation=chance.randint(0, 359), fill=colour)
    return image


def pictures(shapes: dict[str, int], count: int) -> Dataset:
    names = list(shapes) * count
    return Dataset.from_dict({"image": [draw(shapes[name]) for name in names], "label": names})


trainer = IncrementalTrainer(
    model=attach_ssfn_head(AutoModel.from_pretrained(options.model)),
    args=TrainingArguments(options.output),
    processing_class=AutoImageProcessor.from_pretrained(options.model),
)
for shapes in TASKS:
    trainer.train_dataset = pictures(shapes, options.images)
    trainer.train()
trainer.save_model()

classify = pipeline("image-classification", options.output)
for name, sides in (TASKS[0] | TASKS[1]).items():
    answers = [best["label"] for (best,) in classify([draw(sides) for _ in range(5)], top_k=1)]
    print(f"{name}: {answers.count(name)} of 5 new images right")
