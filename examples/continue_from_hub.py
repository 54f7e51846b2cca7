"""Teach a checkpoint on the Hub its next task, with only its id and the new rows, and push it back."""

import argparse

from datasets import Dataset
from huggingface_hub import repo_exists
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from hf_incremental import IncrementalTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repo", required=True, help="NAME/MODEL. A new repository is private")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="where a new repository starts")
parser.add_argument("--train", default="examples/data/task1.csv")
parser.add_argument("--output", default="outputs/hub")
options = parser.parse_args()

# The importance, statistics and replay rows come from the same commit as the weights.
source = options.repo if repo_exists(options.repo) else options.model
trainer = IncrementalTrainer(
    model=AutoModelForSequenceClassification.from_pretrained(source),
    args=TrainingArguments(options.output, hub_model_id=options.repo, save_strategy="no"),
    train_dataset=Dataset.from_csv(options.train),
    processing_class=AutoTokenizer.from_pretrained(source),
)
trainer.train()
trainer.push_to_hub()
print(f"{options.repo}@task-{len(trainer.history)} knows {', '.join(trainer.model.config.id2label.values())}")
