"""Learn several tasks in turn under `accelerate launch`. Nothing in it depends on the number of processes."""

from dataclasses import dataclass, field

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser, TrainingArguments

from hf_incremental import IncrementalConfig, IncrementalTrainer


@dataclass
class Inputs:
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    train_files: list[str] = field(default_factory=lambda: ["examples/data/task1.csv", "examples/data/task2.csv"])
    test_file: str = "examples/data/task1_test.csv"


parser = HfArgumentParser((Inputs, TrainingArguments, IncrementalConfig))
parser.set_defaults(output_dir="outputs/accelerate", save_strategy="no")
inputs, args, incremental = parser.parse_args_into_dataclasses()

trainer = IncrementalTrainer(
    model=AutoModelForSequenceClassification.from_pretrained(inputs.model),
    args=args,
    eval_dataset=Dataset.from_csv(inputs.test_file),
    processing_class=AutoTokenizer.from_pretrained(inputs.model),
    incremental=incremental,
)
# Every process makes the same calls, on the same rows.
for file in inputs.train_files:
    trainer.train_dataset = Dataset.from_csv(file)
    accuracy = trainer.train().metrics["accuracy"]
    trainer.accelerator.print(f"After {file}, with a world size of {args.world_size}: {accuracy:.0%} of the test rows")
trainer.save_model()
