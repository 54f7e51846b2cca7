"""distilgpt2 on Shakespeare: what it gains there, and what it loses on WikiText, beside the stock `Trainer`."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from hf_incremental import IncrementalConfig, IncrementalTrainer
from hf_incremental.backend.products import bfloat16_is_native
from hf_incremental.cli.training_flags import DEFAULTS
from hf_incremental.tasks import task_type
from hf_incremental.tasks.language import LanguageTask

MODEL = "distilbert/distilgpt2"
BLOCK = 128
HELD_OUT_BLOCKS = 48


def blocks(text: str) -> Dataset:
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK, BLOCK)]
    return Dataset.from_dict({"input_ids": rows, "labels": rows})


def spread(rows: Dataset) -> Dataset:
    return rows.select(np.linspace(0, len(rows) - 1, HELD_OUT_BLOCKS, dtype=int))


def read(data: Path, splits: list[str]) -> tuple[Dataset, Dataset, list[Dataset]]:
    """The old sample, the new rows, and held-out rows of the new and the old text for each split."""
    names = ("shakespeare", "wikitext2_valid", "wikitext2_test")
    plays, valid, test = ((data / "text" / f"{name}.txt").read_text(encoding="utf-8") for name in names)
    tenth, half = len(plays) // 10, len(valid) // 2
    texts = {"validation": (plays[8 * tenth : 9 * tenth], valid[half:]), "test": (plays[9 * tenth :], test)}
    held_out = [text for split in splits for text in texts[split]]
    return blocks(valid[:half]), blocks(plays[: 8 * tenth]), [spread(blocks(text)) for text in held_out]


@torch.no_grad()
def losses(model: Any, held_out: list[Dataset]) -> np.ndarray:
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bfloat16_is_native()):
        parts = (torch.tensor(rows["input_ids"][:], device=model.device).split(4) for rows in held_out)
        return np.array([np.mean([float(model.eval()(ids, labels=ids).loss) for ids in part]) for part in parts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds text/.")
    parser.add_argument("runs", nargs="+", help="METHOD[:RATE[:SETTINGS as JSON]], of stock, prepared and no-old-data.")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--splits", nargs="+", choices=["validation", "test"], default=["test"])
    arguments = parser.parse_args()
    old, new, held_out = read(arguments.data, arguments.splits)
    start = losses(pretrained := AutoModelForCausalLM.from_pretrained(MODEL), held_out)
    print(f"Before: {start[0]:.3f} on Shakespeare, {start[1]:.3f} on WikiText", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for run in arguments.runs:
            method, rate, settings = [*run.split(":", 2), "", ""][:3]
            options = {name: value for name, value in DEFAULTS.items() if value is not None} | {
                **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], LanguageTask.batch_size),
                **({"learning_rate": float(rate)} if rate else task_type(pretrained).training_defaults(new, None)),
                "max_steps": arguments.steps,
                "disable_tqdm": True,
            }
            args = TrainingArguments(
                scratch, bf16=bfloat16_is_native(), use_cpu=not torch.cuda.is_available(), **options
            )
            if method == "prepared" and not Path(scratch, "config.json").exists():
                preparing = IncrementalTrainer(AutoModelForCausalLM.from_pretrained(MODEL), args, train_dataset=old)
                preparing.prepare()
                preparing.save_model()
            model = AutoModelForCausalLM.from_pretrained(scratch if method == "prepared" else MODEL)
            config = IncrementalConfig(**json.loads(settings or "{}"))
            trainer = (
                Trainer(model, args, train_dataset=new)
                if method == "stock"
                else IncrementalTrainer(model, args, train_dataset=new, incremental=config)
            )
            trainer.remove_callback(PrinterCallback)
            began = time.process_time()
            trainer.train()
            seconds, change = time.process_time() - began, losses(model, held_out) - start
            for split, (new_change, old_change) in zip(arguments.splits, change.reshape(-1, 2), strict=True):
                print(
                    f"{run}, {split}: gain {-new_change:.3f}, rise {old_change:.3f}, {seconds:.0f} CPU seconds",
                    flush=True,
                )


if __name__ == "__main__":
    main()
