"""Start jobs and commands, each in a new process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timing.job import Figures, gigabytes


@dataclass
class Bench:
    peers: Path
    folder: Path
    """For the checkpoints that measurements start from."""
    output: Path

    def job(self, name: str, as_peer: bool = False, **arguments: Any) -> Figures:
        """Its own figures, and as "whole" the seconds from the start of its process to the end of its work."""
        start = time.time()
        python = self.peers if as_peer else sys.executable
        found = json.loads(run([python, "-m", "timing.job", name, json.dumps(arguments, default=str)])["printed"])
        return found | ({"whole": found["ended"] - start} if "ended" in found else {})

    def command(self, *arguments: Any, status: int = 0) -> Figures:
        return run([sys.executable, "-m", "hf_incremental", *arguments], status)

    def learn(self, model: Any, rows: Path, *flags: Any, test: Path | None = None) -> Figures:
        shutil.rmtree(self.output, ignore_errors=True)
        found = self.command("learn", "--model", model, "--train", rows, "--output", self.output, *flags)
        if test:
            scores = self.command("evaluate", "--model", self.output, "--data", test, "--json")["printed"]
            found["accuracy"] = json.loads(scores).get("accuracy")
        return found

    def checkpoint(self, name: str, model: Any, rows: Path, *flags: Any) -> Path:
        """Made once."""
        if not (self.folder / name).exists():
            self.command("learn", "--model", model, "--train", rows, "--output", self.folder / name, *flags)
        return self.folder / name


def median(measure: Callable[[], Figures]) -> Figures:
    """The middle one of three runs."""
    return sorted((measure() for _ in range(3)), key=lambda figures: figures["seconds"])[1]


def run(arguments: list[Any], status: int = 0) -> Figures:
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, arguments)), stdout=printed, stderr=errors, env=environment)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ending)
        printed.seek(0)
        errors.seek(0)
        if process.returncode != status:
            raise SystemExit(f"{process.args} failed:\n{errors.read()}")
        return {"seconds": seconds, "memory": gigabytes(usage), "printed": printed.read(), "errors": errors.read()}
