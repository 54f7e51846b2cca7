"""Run one job, given as MODULE.FUNCTION and its arguments in JSON. It also runs in the peers' environment."""

import json
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

Figures = dict[str, Any]


def gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def now() -> float:
    """Once a GPU has done its queued work."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


@contextmanager
def timed() -> Iterator[Figures]:
    figures: Figures = {}
    start = now()
    yield figures
    end = now()
    figures.update(seconds=end - start, ended=end, memory=gigabytes(resource.getrusage(resource.RUSAGE_SELF)))


if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    with redirect_stdout(sys.stderr):
        result = getattr(import_module(f"timing.{module}"), function)(**json.loads(sys.argv[2]))
    print(json.dumps(result))
