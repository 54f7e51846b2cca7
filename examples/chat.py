"""Teach a chat model to route queries, and print what it then says to one, and to a general question."""

import argparse

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, pipeline

from hf_incremental import IncrementalTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--train", default="examples/data/task1.csv")
parser.add_argument("--epochs", type=float, default=3)
parser.add_argument("--output", default="outputs/chat")
options = parser.parse_args()

rows = Dataset.from_csv(options.train)
chats = Dataset.from_list([{"prompt": row["text"], "completion": f"Route to: {row['label']}"} for row in rows])
trainer = IncrementalTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"),
    args=TrainingArguments(options.output, learning_rate=2e-4, num_train_epochs=options.epochs, save_strategy="no"),
    train_dataset=chats,
    processing_class=AutoTokenizer.from_pretrained(options.model),
)
metrics = trainer.train().metrics
trainer.save_model()
print(f"{metrics['answers_changed']:.0%} of its answers to general requests have changed.")

chat = pipeline("text-generation", options.output, max_new_tokens=20, do_sample=False)
for request in (rows[0]["text"], "What is the capital of France?"):
    print(request, "→", chat([{"role": "user", "content": request}])[0]["generated_text"][-1]["content"])
