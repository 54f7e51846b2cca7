"""Jobs for Transformers alone, in this project's environment, and the pieces that our own jobs share with them."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from transformers import Trainer, TrainingArguments

from timing.job import Figures, timed
from timing.rows import accuracy, read

PIPELINE_BATCH_SIZES = (8, 32, 128)
TRIAL_SHARE = 20


def arguments(**settings: Any) -> TrainingArguments:
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    return TrainingArguments(tempfile.gettempdir(), use_cpu=not torch.cuda.is_available(), **quiet, **settings)


def dataset(path: str) -> datasets.Dataset:
    inputs, labels = read(path)
    if Path(path).is_dir():
        return datasets.Dataset.from_dict({"image": inputs, "label": labels}).cast_column("image", datasets.Image())
    return datasets.Dataset.from_dict({"text": inputs, "label": labels})


def tokenized(path: str, model: Any, tokenizer: Any) -> datasets.Dataset:
    texts, labels = read(path)
    ids = [model.config.label2id[label] for label in labels]
    return datasets.Dataset.from_dict({**tokenizer(texts, truncation=True), "label": ids})


def scored(trainer: Trainer, rows: Any) -> float:
    output = trainer.predict(rows)
    return float((output.predictions.argmax(1) == output.label_ids).mean())


def task(model: str, rows: str, test: str, settings: dict[str, Any]) -> Figures:
    """The stock `Trainer` on the new rows alone."""
    from hf_incremental import IncrementalTrainer, add_labels

    has_images = Path(rows).is_dir()
    auto = (
        transformers.AutoModelForImageClassification if has_images else transformers.AutoModelForSequenceClassification
    )
    classifier, processor = auto.from_pretrained(model), transformers.AutoProcessor.from_pretrained(model)
    add_labels(classifier, read(rows)[1])

    def transform(batch: dict[str, Any]) -> dict[str, Any]:
        ids = [classifier.config.label2id[label] for label in batch["label"]]
        return {**processor(batch["image"], return_tensors="pt"), "label": ids}

    images = {"remove_unused_columns": False, "train_sampling_strategy": "random"} if has_images else {}
    trainer = Trainer(classifier, arguments(**settings | images), processing_class=processor)
    with timed() as figures:
        trainer.train_dataset = (
            dataset(rows).with_transform(transform) if has_images else tokenized(rows, classifier, processor)
        )
        trainer.train()
    # Ours scores it, because that is over sooner.
    scorer = IncrementalTrainer(classifier, arguments(**settings), processing_class=processor, incremental_state="none")
    return figures | {"accuracy": scored(scorer, dataset(test))}


def _pipeline(model: str, rows: str, bf16: bool) -> Any:
    dtype = torch.bfloat16 if bf16 else torch.float32
    if Path(rows).is_dir():
        classify = transformers.pipeline("image-classification", model, dtype=dtype)
        return lambda inputs, size: [best[0]["label"] for best in classify(inputs, batch_size=size, top_k=1)]
    classify = transformers.pipeline("text-classification", model, dtype=dtype)
    return lambda inputs, size: [best["label"] for best in classify(inputs, batch_size=size, truncation=True)]


def best_batch_size(model: str, rows: str, bf16: bool) -> Figures:
    """Its documentation advises measuring this."""
    classify, inputs, seconds = _pipeline(model, rows, bf16), read(rows)[0], {}
    trial = inputs[:: max(1, min(TRIAL_SHARE, len(inputs) // 64))]
    for size in (1, *PIPELINE_BATCH_SIZES):
        with timed() as figures:
            classify(trial if size > 1 else trial[:2], size)
        seconds[size] = figures["seconds"]
    return {"size": min(PIPELINE_BATCH_SIZES, key=seconds.__getitem__)}


def pipeline(model: str, rows: str, bf16: bool, size: int, by_length: bool = False) -> Figures:
    classify, (inputs, labels) = _pipeline(model, rows, bf16), read(rows)
    if by_length:
        inputs, labels = map(
            list, zip(*sorted(zip(inputs, labels, strict=True), key=lambda row: len(row[0])), strict=True)
        )
    with timed() as figures:
        answers = classify(inputs, size)
    return figures | {"accuracy": accuracy(answers, labels)}
