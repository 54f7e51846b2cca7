"""Draw the README's plot: Banking77's accuracy on the labels learned so far, after each of seven tasks."""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from class_incremental import RECIPES
from protocol import accuracy, learn, write_tasks

from hf_incremental.checkpoint.sources import read_manifest

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CURVES = {
    "SSFN head": ("--method ssfn", "#1b9e77", 7),
    "Fine-tuning, with the defaults": ("--method finetune", "#2b6cb0", -7),
    "Plain fine-tuning": (f"--method finetune {RECIPES['plain']}", "#777777", 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/.")
    parser.add_argument("--output", type=Path, default=Path("docs/figures/headline.png"))
    arguments = parser.parse_args()
    figure, axes = plt.subplots(figsize=(7.5, 3), layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        files = write_tasks(arguments.data, "banking77", 0, False, Path(scratch))
        for name, (flags, colour, lift) in CURVES.items():
            output = Path(scratch, name)
            learn(MODEL, files.tasks, output, [*flags.split(), "--eval", files.test])
            curve = [100 * task["evaluation"]["accuracy"] for task in read_manifest(str(output))["tasks"]]
            final, labels = 100 * accuracy(output, files.test), range(11, 78, 11)
            print(f"{name}: {final:.2f} on the whole test set, after", [round(one, 1) for one in curve], flush=True)
            axes.plot(labels, curve, "o-", color=colour, markersize=4)
            place = {"xytext": (8, lift), "textcoords": "offset points", "va": "center"}
            axes.annotate(f"{name}: {final:.1f}%", (labels[-1], curve[-1]), color=colour, **place)
    axes.set(xticks=labels, ylim=(0, 104), xlabel="Labels learned, 11 a task", ylabel="Test accuracy, %")
    axes.set_title("Banking77, one task at a time", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
