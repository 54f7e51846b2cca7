"""Learn a public data set task by task through the command, and print each recipe's final accuracy and time."""

import argparse
import tempfile
from pathlib import Path

from protocol import Files, accuracy, learn, python, write_tasks

# A head that is trained by gradient descent alone needs more of it than a realigned one.
ALONE = "--no-realign-head --distill none --protect none --learning-rate 3e-4 --num-train-epochs 3"
RECIPES = {
    "default": "",
    "no-rows": "--replay none",
    "float32": "--bf16 false",
    # Each method by itself.
    "plain": f"{ALONE} --replay none",
    "random-alone": f"{ALONE} --replay random",
    "fdr-alone": f"{ALONE} --replay fdr",
    "border-alone": f"{ALONE} --replay border_control",
    "shutoff-alone": f"{ALONE} --replay none --protect shutoff",
    "lwf-alone": f"{ALONE} --replay none --distill logits --distill-weight 1",
    # The default, with one thing changed.
    "no-distillation": "--distill none",
    "logit-distillation": "--distill logits --distill-weight 1",
    "no-realignment": "--no-realign-head --learning-rate 3e-4",
    "fdr": "--replay fdr",
    "border": "--replay border_control",
    "random": "--replay random",
    "hard-shutoff": "--protect shutoff --shutoff-mode hard",
    "regularised-shutoff": "--protect shutoff --shutoff-mode regularised",
}
# The stock `Trainer` on all rows at once.
RETRAINING = {
    "retrain": "",
    "retrain-tuned": "--learning_rate 2e-4 --num_train_epochs 8 --warmup_steps 0.1 --per_device_train_batch_size 32 "
    "--train_sampling_strategy group_by_length --bf16 --use_cpu",
}


def run(recipe: str, model: str, files: Files, output: Path, flags: list[str]) -> float:
    """Leave the final model in `output`, and return the seconds that the last process took."""
    if recipe in RETRAINING:
        script = Path(__file__).with_name("stock_trainer.py")
        return python(script, model, files.everything, "--output_dir", output, *RETRAINING[recipe].split(), *flags)[1]
    return learn(model, files.tasks, output, ["--method", "finetune", *RECIPES[recipe].split(), *flags])[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to every recipe.", allow_abbrev=False)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/ or clinc150/.")
    parser.add_argument("--dataset", choices=["banking77", "clinc150"], default="banking77")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--recipes", nargs="+", choices=[*RECIPES, *RETRAINING], default=["default", "retrain"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="Each gives another order of the labels.")
    parser.add_argument("--validation", action="store_true", help="Score on a fifth of the training rows.")
    arguments, flags = parser.parse_known_args()
    print("| Recipe | Seed | Final accuracy | Last process, seconds |\n|---|---|---|---|", flush=True)
    for seed in arguments.seeds:
        for recipe in arguments.recipes:
            with tempfile.TemporaryDirectory() as scratch:
                files = write_tasks(arguments.data, arguments.dataset, seed, arguments.validation, Path(scratch))
                output = Path(scratch) / "model"
                seconds = run(recipe, arguments.model, files, output, flags)
                print(f"| {recipe} | {seed} | {100 * accuracy(output, files.test):.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
