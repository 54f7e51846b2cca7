"""Write the example cards anew: teach a pretrained encoder the three example tasks, by each method."""

import tempfile
from pathlib import Path

import pandas as pd

from hf_incremental.cli import main as command
from hf_incremental.hub.card import model_card
from hf_incremental.hub.upload import Upload

HERE = Path(__file__).parent
DATA = HERE.parent / "examples" / "data"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = (1, 2, 3)


def card_of(method: str, scratch: Path) -> str:
    folder, test = scratch / method, scratch / "test.csv"
    for task in TASKS:
        pd.concat(pd.read_csv(DATA / f"task{seen}_test.csv") for seen in TASKS[:task]).to_csv(test, index=False)
        files = ["--train", DATA / f"task{task}.csv", "--eval", test, "--output", folder]
        if command(list(map(str, ["learn", "--model", folder if task > 1 else ENCODER, "--method", method, *files]))):
            raise SystemExit(f"Task {task} failed.")
    return model_card(Upload(folder), f"example/intents-{method}", [], {}, f"task-{len(TASKS)}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for method in ("finetune", "ssfn"):
            (HERE / f"{method}.md").write_text(card_of(method, Path(scratch)), encoding="utf-8")


if __name__ == "__main__":
    main()
