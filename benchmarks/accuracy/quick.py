"""The same comparison in small, on the examples' model-written rows. It exits with 1 if a default falls short."""

import tempfile
from pathlib import Path

import pandas as pd

from accuracy import runs
from accuracy.cases import ENCODER, TASKS, Case, Data, shuffled

EXAMPLES = Path(__file__).parents[2] / "examples" / "data"
LEAST_SHARE = 0.9


def intents(data: Path) -> Data:
    tasks, tests = ([pd.read_csv(data / f"task{n + 1}{end}.csv") for n in range(TASKS)] for end in ("", "_test"))
    return Data(tasks, pd.concat(tests))


def two_intents(data: Path) -> Data:
    """Each row joins two queries. A task is tagged only for its own labels."""

    def joined(rows: pd.DataFrame) -> pd.DataFrame:
        pairs = zip(rows.itertuples(), shuffled(rows).itertuples(), strict=True)
        return pd.DataFrame([{"text": f"{a.text} {b.text}", "label": sorted({a.label, b.label})} for a, b in pairs])

    single = intents(data)
    whole = joined(single.everything)
    own = ({*task["label"]} for task in single.tasks)
    tasks = [whole.assign(label=[sorted(names.intersection(row)) for row in whole["label"]]) for names in own]
    return Data(tasks, joined(single.test), whole)


def numbers(data: Path) -> Data:
    """Each intent stands for a number."""
    single = intents(data)
    values = {name: at % 3 * 100.0 for at, name in enumerate(single.test["label"].unique())}
    *tasks, test = (rows.assign(label=rows["label"].map(values)) for rows in (*single.tasks, single.test))
    return Data([rows[::2] for rows in tasks], test)


# With what each must nearly reach: a tuned `Trainer` on all rows, an F1, or two thirds of the mean's squared error.
CASES = (
    (Case("classification", ENCODER, intents, ((3e-4, 4),)), None),
    (Case("multi-label", ENCODER, two_intents, (), ("ssfn",)), 0.75),
    (Case("regression", ENCODER, numbers, ()), 4444),
)


def main() -> None:
    shares = []
    for case, stated in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            data, folder = case.data(EXAMPLES), Path(scratch)
            trivial = runs.trivial(case, data)
            wanted = stated or runs.stock(case, data, [data.everything], *case.stock[0], folder)
            for method in case.methods:
                ours = runs.ours(case, data, method, folder)
                shares.append((ours - trivial) / (wanted - trivial))
                print(
                    f"{case.task}, {method}: {ours:.3f}, from a trivial {trivial:.3f} toward {wanted:.3f}", flush=True
                )
    raise SystemExit(min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    main()
