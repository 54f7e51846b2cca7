"""Teach a language model two sets of texts in turn, in one LoRA adapter, and print what the second did to each."""

import argparse

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

from hf_incremental import IncrementalTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--train", nargs="+", default=["examples/data/task1.csv", "examples/data/task2.csv"])
parser.add_argument("--epochs", type=float, default=2)
parser.add_argument("--output", default="outputs/language")
options = parser.parse_args()

set_seed(0)
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = IncrementalTrainer(
    model=get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)),
    args=TrainingArguments(options.output, learning_rate=2e-3, num_train_epochs=options.epochs, save_strategy="no"),
    processing_class=AutoTokenizer.from_pretrained(options.model),
)
for file in options.train:
    trainer.train_dataset = Dataset.from_csv(file).select_columns("text")
    trainer.train()
trainer.save_model()

# The losses are on rows that no step used.
for score in trainer.history[-1]["retention"]["scores"]:
    print(f"The last task took the loss of task {score['task']} from {score['before']:.3f} to {score['after']:.3f}")
