"""EuroSAT in five tasks by fine-tuning, beside the stock `Trainer` on all images at once."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from protocol import accuracy, learn, write_tasks
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer

from hf_incremental.cli.training_flags import training_arguments, training_values
from hf_incremental.files import ReadOptions, open_image, read_examples
from hf_incremental.tasks.single_label import SingleLabel

# Longer and faster than the command's defaults, which are too few steps for a fresh head.
STOCK_FLAGS = "--num-train-epochs 5 --learning-rate 3e-4 --train-sampling-strategy random --remove-unused-columns false"


def stock(name: str, images: Path, flags: list[str], folder: Path) -> None:
    rows = read_examples(str(images), ReadOptions()).rows.class_encode_column("label")
    labels = dict(enumerate(rows.features["label"].names))
    model = AutoModelForImageClassification.from_pretrained(name, id2label=labels, ignore_mismatched_sizes=True)
    processor = AutoImageProcessor.from_pretrained(name)

    def transform(batch: dict[str, Any]) -> dict[str, Any]:
        return {**processor(list(map(open_image, batch["image"])), return_tensors="pt"), "label": batch["label"]}

    args = training_arguments(training_values([*STOCK_FLAGS.split(), *flags]), SingleLabel, folder, str(folder))
    trainer = Trainer(model, args, train_dataset=rows.with_transform(transform), processing_class=processor)
    trainer.train()
    trainer.save_model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both sides.")
    parser.add_argument("data", type=Path, help="A folder that holds eurosat/.")
    parser.add_argument("--model", default="microsoft/resnet-18")
    parser.add_argument("--runs", nargs="+", default=["all-at-once", "in-tasks"])
    arguments, flags = parser.parse_known_args()
    for run in arguments.runs:
        with tempfile.TemporaryDirectory() as scratch:
            files, output = write_tasks(arguments.data, "eurosat", 0, False, Path(scratch)), Path(scratch, "model")
            if run == "all-at-once":
                stock(arguments.model, files.everything, flags, output)
            else:
                learn(arguments.model, files.tasks[:1], output, ["--new-head", *flags])
                learn(output, files.tasks[1:], output, flags)
            print(f"{run}: {100 * accuracy(output, files.test):.2f}", flush=True)


if __name__ == "__main__":
    main()
