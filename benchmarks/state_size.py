"""The size of a fully fine-tuned model's state against its float32 weights, as Banking77's labels come in 20 tasks."""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from protocol import read, written

from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.cli import main as command

TASKS = 20
# The state holds the same tensors however many rows a label had.
ROWS_PER_LABEL = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    rows = read(arguments.data, "banking77")[0].groupby("label").head(ROWS_PER_LABEL)
    labels, model = sorted(set(rows["label"])), arguments.model
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        for task in range(1, TASKS + 1):
            train = written(rows[rows["label"].isin(labels[task - 1 :: TASKS])], Path(scratch, "rows"))
            flags = ["--method", "finetune", "--num-train-epochs", 1, "--replay-per-label", 1, "--disable-tqdm", True]
            with redirect_stdout(io.StringIO()):
                if command(list(map(str, ["learn", "--model", model, "--train", train, "--output", folder, *flags]))):
                    raise SystemExit(f"Task {task} failed.")
            model = folder
            if task in (1, TASKS):
                sizes = {path.name: path.stat().st_size for path in sorted((folder / "incremental").iterdir())}
                weights = (folder / "model.safetensors").stat().st_size
                share = (sum(sizes.values()) - sizes["replay.parquet"]) / weights
                known = len(read_manifest(str(folder))["labels"])
                print(f"Task {task}, {known} labels: {share:.3f} of {weights:,} bytes of weights. {sizes}", flush=True)


if __name__ == "__main__":
    main()
