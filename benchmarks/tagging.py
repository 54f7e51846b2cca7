"""WNUT-17 with its entity types in three tasks, beside the stock `Trainer` on all types at once."""

import argparse
import random
import tempfile
from pathlib import Path

import pandas as pd
from protocol import figures, learn, split_labels, written
from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification, Trainer

from hf_incremental.cli.training_flags import training_arguments, training_values
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.tasks import task_type
from hf_incremental.tasks.tagging import Tagging, entity_type

TASKS = 3


def stock(name: str, rows: pd.DataFrame, flags: list[str], folder: Path) -> Path:
    tags = sorted({tag for row in rows["label"] for tag in row})
    model = AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(tags)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    found = task_type(model).encode(rows.to_dict("records"), tokenizer)
    items = [{key: value[0].tolist() for key, value in found.batch([row]).items()} for row in range(len(found))]
    args = training_arguments(training_values(flags), Tagging, folder, str(folder), len(items))
    trainer = Trainer(model, args, DataCollatorForTokenClassification(tokenizer), items, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both sides.")
    parser.add_argument("data", type=Path, help="A folder that holds wnut17/.")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--runs", nargs="+", default=["all-at-once", "same-sentences", "own-sentences"])
    parser.add_argument("--validation", action="store_true", help="Score the development set.")
    arguments, flags = parser.parse_known_args()
    source = arguments.data / "wnut17"
    rows = pd.DataFrame(read_examples(str(source / "train.conll"), ReadOptions(), target="tags").rows.to_list())
    test = source / ("dev.conll" if arguments.validation else "test.conll")
    types = split_labels({entity_type(tag) for row in rows["label"] for tag in row} - {"O"}, TASKS, 0)
    # With its own sentences, each sentence goes to one task: that of one of its entities, if it has any.
    chance = random.Random(0)
    fitting = ([n for n, own in enumerate(types) if set(own) & set(map(entity_type, row))] for row in rows["label"])
    homes = pd.Series([chance.choice(tasks or range(TASKS)) for tasks in fitting])
    for run in arguments.runs:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if run == "all-at-once":
                print(run, figures(stock(arguments.model, rows, flags, folder), test), flush=True)
                continue
            tasks = []
            for number, own in enumerate(types):
                part = rows if run == "same-sentences" else rows[homes == number]
                tags = [[tag if entity_type(tag) in own else "O" for tag in row] for row in part["label"]]
                tasks.append(written(part.assign(label=tags), folder / f"task{number}"))
            learn(arguments.model, tasks, folder / "model", ["--task", "token-classification", *flags])
            print(run, figures(folder / "model", test), flush=True)


if __name__ == "__main__":
    main()
