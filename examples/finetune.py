"""An ordinary fine-tuning script with one line changed. Run it again on its own output to add labels."""

from dataclasses import dataclass

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser, TrainingArguments

from hf_incremental import IncrementalTrainer as Trainer  # was: from transformers import Trainer


@dataclass
class Inputs:
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    train_file: str = "examples/data/task1.csv"
    test_file: str = "examples/data/task1_test.csv"


parser = HfArgumentParser((Inputs, TrainingArguments))
parser.set_defaults(output_dir="outputs/finetune", save_strategy="no")
inputs, args = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(inputs.model)
model = AutoModelForSequenceClassification.from_pretrained(inputs.model)


def read(file: str) -> Dataset:
    rows = Dataset.from_csv(file).class_encode_column("label")
    return rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)


trainer = Trainer(
    model=model,
    args=args,
    train_dataset=read(inputs.train_file),
    eval_dataset=read(inputs.test_file),
    processing_class=tokenizer,
)
trainer.log_metrics("train", trainer.train().metrics)
trainer.save_model()
