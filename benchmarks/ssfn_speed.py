"""Time the 7 Banking77 tasks in one process: the SSFN head, the encoder's bare forward pass, and adaptive-classifier.

Loading the model and scoring are not timed. The peer is no dependency, and goes in a folder of its own:
    pip install --no-deps --target PEER adaptive-classifier faiss-cpu
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
import transformers
from datasets import Dataset
from protocol import TASKS, read, split_labels
from transformers import AutoModel, AutoTokenizer, PrinterCallback, TrainingArguments

from hf_incremental import IncrementalTrainer, attach_ssfn_head

BATCH_ROWS = 96


def ssfn(name: str, tasks: list[pd.DataFrame], test: pd.DataFrame, bfloat16: bool) -> tuple[float, float]:
    model, tokenizer = attach_ssfn_head(AutoModel.from_pretrained(name)), AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, bf16=bfloat16, use_cpu=True, disable_tqdm=True)
        start = time.perf_counter()
        trainer = IncrementalTrainer(model=model, args=args, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        for rows in tasks:
            trainer.train_dataset = Dataset.from_pandas(rows)
            trainer.train()
        seconds = time.perf_counter() - start
        output = trainer.predict(Dataset.from_pandas(test))
    return seconds, (output.predictions.argmax(1) == output.label_ids).mean()


@torch.no_grad()
def forward_pass(name: str, tasks: list[pd.DataFrame], bfloat16: bool) -> float:
    """At its best: tokenized beforehand, and sorted by length."""
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    ids = sorted(tokenizer(list(pd.concat(tasks)["text"]))["input_ids"], key=len)
    batches = [
        tokenizer.pad({"input_ids": ids[i : i + BATCH_ROWS]}, return_tensors="pt")
        for i in range(0, len(ids), BATCH_ROWS)
    ]
    start = time.perf_counter()
    with torch.autocast("cpu", enabled=bfloat16):
        for batch in batches:
            model(**batch)
    return time.perf_counter() - start


def peer(name: str, tasks: list[pd.DataFrame], test: pd.DataFrame) -> tuple[float, float]:
    from adaptive_classifier import AdaptiveClassifier

    classifier = AdaptiveClassifier(name, device="cpu", use_onnx=False)
    start = time.perf_counter()
    for rows in tasks:
        classifier.add_examples(list(rows["text"]), list(rows["label"]))
    seconds = time.perf_counter() - start
    answers = [best[0][0] for best in classifier.predict_batch(list(test["text"]))]
    return seconds, (test["label"] == answers).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/.")
    parser.add_argument("--peer", help="The folder that adaptive-classifier was installed in.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    train, test = read(arguments.data, "banking77")
    tasks = [train[train["label"].isin(labels)] for labels in split_labels(train["label"], TASKS["banking77"], 0)]
    for precision, bfloat16 in (("bfloat16", True), ("float32", False)):
        seconds, accuracy = ssfn(arguments.model, tasks, test, bfloat16)
        bare = forward_pass(arguments.model, tasks, bfloat16)
        print(f"SSFN head, {precision}: {seconds:.1f} s, {accuracy:.2%}; bare forward pass {bare:.1f} s", flush=True)
    if arguments.peer:
        sys.path.append(arguments.peer)
        seconds, accuracy = peer(arguments.model, tasks, test)
        print(f"adaptive-classifier: {seconds:.1f} s, {accuracy:.2%}")


if __name__ == "__main__":
    main()
