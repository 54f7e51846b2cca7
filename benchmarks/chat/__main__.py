"""Teach a chat model a task by each recipe, and print what it learned and what it kept."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

from protocol import python

RATE, ADAPTER_RATE = 2e-4, 1e-3
RECIPES: dict[str, dict[str, Any]] = {
    "untrained": {},
    "sft-trainer": {"trainer": "sft", "rate": RATE},
    "sft-trainer-lora": {"trainer": "sft", "rate": ADAPTER_RATE, "adapter": "lora"},
    "plain": {"trainer": "plain", "rate": RATE, "averaged": True},
    "plain-slow": {"trainer": "plain", "rate": RATE / 2},
    "lora": {"trainer": "plain", "rate": ADAPTER_RATE, "adapter": "lora"},
    "osf": {"trainer": "plain", "rate": RATE * 2, "adapter": "osf"},
    "eaft": {"trainer": "eaft", "rate": RATE},
    "ours": {"trainer": "ours", "rate": RATE},
    "ours-lora": {"trainer": "ours", "rate": ADAPTER_RATE, "adapter": "lora"},
    "ours-mixin": {"trainer": "mixin", "rate": RATE},
    "ours-shutoff": {"trainer": "ours", "rate": RATE, "config": {"protect": "shutoff"}},
    # For an encoder-decoder, which `SFTTrainer` does not take.
    "unprotected": {"trainer": "ours", "rate": RATE, "config": {"generated_rows": 0, "replay": "none"}},
}
COLUMNS = {
    "questions": ".1f",
    "ifeval": ".1f",
    "answers_changed": ".0%",
    "drift": ".3f",
    "seconds": ".0f",
    "memory": ".2f",
}


def results(work: Path, **job: Any) -> list[dict[str, Any]]:
    """From a process of its own, unless an earlier run left them."""
    request = json.dumps(job, sort_keys=True)
    if not (path := work / f"{hashlib.sha256(request.encode()).hexdigest()[:12]}.json").exists():
        path.write_text(python("-m", "chat.run", request)[0].splitlines()[-1])
    return list(json.loads(path.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder that holds banking77/, e2e/, gsm8k/ and ifeval/.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--tasks", nargs="+", default=["routing", "writing"], help="routing+writing learns both in a row."
    )
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=[*RECIPES][:-1])
    parser.add_argument(
        "--validation", action="store_true", help="Score on other rows and questions, and not on IFEval."
    )
    parser.add_argument(
        "--work", type=Path, default=Path("outputs/chat"), help="Results that are here are not run again."
    )
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    print(
        "| Task | Recipe | Its score | Questions | IFEval | Answers changed | Drift | Seconds | Peak GB |\n"
        + "|---" * 9
        + "|"
    )
    for names in arguments.tasks:
        for recipe in arguments.recipes:
            job = {"data": str(arguments.data.resolve()), "model": arguments.model, "validation": arguments.validation}
            found = results(arguments.work, tasks=(tasks := names.split("+")), **job, **RECIPES[recipe])
            for number, row in enumerate(found):
                row["memory"] = row.get("memory") and row["memory"] / 1e6
                cells = [format(row[key], style) if row.get(key) is not None else "" for key, style in COLUMNS.items()]
                own = ", ".join(f"{row[task]:.4g}" for task in tasks if task in row)
                name = "averaged" if number == len(tasks) else recipe
                print(
                    f"| {'+'.join(task for task in tasks if task in row)} | {name} | {own} | {' | '.join(cells)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
