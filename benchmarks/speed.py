"""Time each feature beside its peers, through Python and through the command, and print the table.

Each measurement is a new process. It needs Linux or macOS, and a machine that does nothing else.
"""

import argparse
import tempfile
from pathlib import Path

from timing import comparisons, others, plot, scaling
from timing.bench import Bench
from timing.inputs import Inputs
from timing.table import HEADER

PARTS = {
    part.__name__: part
    for part in (
        comparisons.ssfn,
        comparisons.ssfn_inputs,
        comparisons.predict,
        comparisons.fisher,
        comparisons.steps,
        comparisons.tasks,
        comparisons.shutoff,
        comparisons.selection,
        comparisons.start,
        scaling.history,
        scaling.rows,
        scaling.labels,
        others.types,
        others.commands,
    )
}

USUAL = ["ssfn", "steps", "tasks", "history", "commands"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with banking77/, clinc150/, eurosat/, text/ and wnut17/")
    parser.add_argument("--peers", type=Path, required=True, help="the Python of an environment with peers.txt")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=USUAL)
    parser.add_argument("--plot", type=Path, help="an image to draw the first lines of `ssfn` in")
    parser.add_argument("--keep", type=Path, help="a folder in which the starting checkpoints last from run to run")
    arguments = parser.parse_args()
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(arguments.peers, folder, Path(scratch, "output"))
        inputs = Inputs(arguments.data, folder)
        lines = []
        for name in arguments.parts:
            for line in PARTS[name](bench, inputs):
                print(line, flush=True)
                lines.append(line)
    if arguments.plot:
        plot.draw(lines, arguments.plot)


if __name__ == "__main__":
    main()
