"""A job that looks inside the command, and so must not import torch before it does."""

import time
from typing import Any

from hf_incremental import cli
from timing.job import Figures


def learn(flags: list[str]) -> Figures:
    """The seconds of `train`, and of its training steps."""
    cli._imported("learn")
    from hf_incremental.cli.learn import CommandTrainer
    from timing.ours import Clock

    clock, train, figures = Clock(), CommandTrainer.train, {}

    def timed_train(trainer: Any, *args: Any) -> None:
        trainer.add_callback(clock)
        start = time.time()
        train(trainer, *args)
        figures.update(seconds=time.time() - start, loop=clock.times[-1] - clock.times[0])

    CommandTrainer.train = timed_train
    if cli.main(["learn", *flags]):
        raise SystemExit("The command failed.")
    return figures
