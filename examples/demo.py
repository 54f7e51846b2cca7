"""Teach a pretrained encoder three months of support intents, with IncrementalTrainer and with a stock Trainer."""

import argparse
import csv
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from hf_incremental import IncrementalTrainer, add_labels

DATA = Path(__file__).parent / "data"
TASKS = (1, 2, 3)


def read(*names: str) -> datasets.Dataset:
    lines = (DATA.joinpath(f"{name}.csv").read_text(encoding="utf-8").splitlines() for name in names)
    return datasets.Dataset.from_list([row for file in lines for row in csv.DictReader(file)])


def arguments(folder: str, **settings: Any) -> TrainingArguments:
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    return TrainingArguments(folder, per_device_train_batch_size=16, **quiet, **settings)


def incremental(source: str, tokenizer: Any, rows: datasets.Dataset, folder: str) -> Trainer:
    """The rows go in as they are: text, and labels by name."""
    model = AutoModelForSequenceClassification.from_pretrained(source)
    return IncrementalTrainer(model=model, args=arguments(folder), train_dataset=rows, processing_class=tokenizer)


def plain(source: str, tokenizer: Any, rows: datasets.Dataset, folder: str) -> Trainer:
    """It gets more steps, and larger ones, because it must train the head's new outputs from nothing."""
    labels = sorted(set(rows["label"]))
    first = {} if source == folder else {"id2label": dict(enumerate(labels))}
    model = AutoModelForSequenceClassification.from_pretrained(source, **first)
    add_labels(model, labels)
    ids = {label: index for index, label in model.config.id2label.items()}
    rows = datasets.Dataset.from_list([{**tokenizer(row["text"]), "label": ids[row["label"]]} for row in rows])
    args = arguments(folder, learning_rate=2e-4, num_train_epochs=6, warmup_steps=0.1)
    return Trainer(model=model, args=args, train_dataset=rows, processing_class=tokenizer)


@torch.no_grad()
def accuracy(model: Any, tokenizer: Any, tasks: tuple[int, ...]) -> str:
    if not tasks:
        return "-"
    rows = read(*(f"task{task}_test" for task in tasks))
    inputs = tokenizer(rows["text"][:], padding=True, return_tensors="pt").to(model.device)
    answers = [model.config.id2label[index] for index in model.eval()(**inputs).logits.argmax(1).tolist()]
    return f"{sum(answer == label for answer, label in zip(answers, rows['label'], strict=True)) / len(rows):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    base = parser.parse_args().model
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(base)
    print("Each task brings 4 new labels, and sees only the previous checkpoint and its own 120 rows.\n")
    print(f"{'':<20}{'task':>6}{'old labels':>12}{'new labels':>12}")
    for name, make_trainer in (("IncrementalTrainer", incremental), ("Plain fine-tuning", plain)):
        with tempfile.TemporaryDirectory() as folder:
            for task in TASKS:
                transformers.set_seed(task)
                trainer = make_trainer(base if task == 1 else folder, tokenizer, read(f"task{task}"), folder)
                trainer.remove_callback(PrinterCallback)
                trainer.train()
                trainer.save_model()
                old, new = (accuracy(trainer.model, tokenizer, tasks) for tasks in (TASKS[: task - 1], (task,)))
                print(f"{name:<20}{task:>6}{old:>12}{new:>12}", flush=True)


if __name__ == "__main__":
    main()
