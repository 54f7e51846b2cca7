"""The baseline: a stock `Trainer` on one file of rows. Flags beyond the first two are `TrainingArguments`."""

import sys

import pandas as pd
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)


def main() -> None:
    name, path, *flags = sys.argv[1:]
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(["--save_strategy", "no", *flags])
    set_seed(args.seed)
    rows = Dataset.from_pandas(pd.read_parquet(path)).class_encode_column("label")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(rows.features["label"].names))
    )
    rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    trainer = Trainer(model=model, args=args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
