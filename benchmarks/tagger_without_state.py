"""Teach a Hub tagger one more type from 300 sentences. Its old types are scored against its own earlier tags."""

import argparse
import re
import tempfile
from pathlib import Path

import pandas as pd
from protocol import figures, learn, written

from hf_incremental import Predictor
from hf_incremental.files import ReadOptions, read_examples
from hf_incremental.tags import entity_type

TRAINED, SCORED, GENERAL = 300, 400, 600
TYPES = {"Disease": ("ncbi_disease", "devel.conll"), "product": ("wnut17", "dev.conll")}


def tagged(path: Path, name: str, count: int) -> pd.DataFrame:
    """Sentences tagged for one type alone. Those that have it come first, and fill up to half of the places."""
    rows = pd.DataFrame(read_examples(str(path), ReadOptions(), target="tags").rows.to_list())
    rows = rows.sample(frac=1, random_state=0)
    rows["label"] = [[tag if entity_type(tag) == name else "O" for tag in row] for row in rows["label"]]
    has_type = rows["label"].map(lambda row: set(row) != {"O"})
    return pd.concat([rows[has_type][: count // 2], rows[~has_type]])[:count].sample(frac=1, random_state=0)


def general(path: Path, count: int) -> list[list[str]]:
    """WikiText's sentences that have no unknown word."""
    text = re.sub(r"@(.)@", r"\1", path.read_text(encoding="utf-8"))
    found = [one.split() for line in text.splitlines() for one in re.split(r"(?<= \.) ", line)]
    found = [words for words in found if 8 <= len(words) <= 40 and words[-1] == "." and "<unk>" not in words]
    return pd.Series(found).sample(count, random_state=0).tolist()


def self_tagged(model: str, sentences: list[list[str]]) -> pd.DataFrame:
    return pd.DataFrame({"tokens": sentences, "label": [row["label"] for row in Predictor(model)(sentences)]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `learn`.")
    parser.add_argument("data", type=Path, help="A folder that holds ncbi_disease/, wnut17/ and text/.")
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--validation", action="store_true", help="Score the development sets.")
    arguments, flags = parser.parse_known_args()
    text = arguments.data / "text" / f"wikitext2_{'valid' if arguments.validation else 'test'}.txt"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        old = written(self_tagged(arguments.model, general(text, GENERAL)), folder / "old")
        for name in arguments.types:
            source, development = arguments.data / TYPES[name][0], TYPES[name][1]
            train = written(tagged(source / "train.conll", name, TRAINED), folder / "train")
            test = tagged(source / (development if arguments.validation else "test.conll"), name, SCORED)
            learn(arguments.model, [train], folder / name, flags)
            files = old, written(test, folder / "test")
            scores = {label: one for file in files for label, one in figures(folder / name, file)["labels"].items()}
            print(*(f"{label} {100 * one['f1']:.1f} ({one['rows']})" for label, one in scores.items()), sep=", ")


if __name__ == "__main__":
    main()
