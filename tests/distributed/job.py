"""One of two processes. It runs everything in one launch, since starting takes longer than any of it."""

import contextlib
import io
import os
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

from hf_incremental import IncrementalError, compute_fisher
from hf_incremental.cli import main
from tests import tiny
from tests.distributed import sharded
from tests.distributed.scenarios import NO_DROPOUT, SCENARIOS, Place, Sharding, outcome, unlabeled
from tests.tiny import FIRST, SECOND

SHARDED = ["classifier", "hard_shutoff", "own_loss_and_ewc", "causal_lm", "lora", "resumed"]


def continued(place, start):
    model = tiny.load(start, **NO_DROPOUT)
    place.trainer(model, tiny.rows(SECOND, 6)).train()
    return outcome(model)


def command(folder, start, batch):
    flags = ["--model", start, "--train", folder.parent / "rows.csv", "--output", folder, "--bf16", "false"]
    flags += ["--per-device-train-batch-size", batch, "--optim", "sgd", "--learning-rate", 0.05]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["learn", *map(str, flags)])
    return status, out.getvalue(), err.getvalue()


def unseeded(place, rank):
    class Alone(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if rank == 0:
                compute_fisher(model, tiny.rows(FIRST, 1).map(lambda _: {"label": "apple"}), tiny.tokenizer())

    model = tiny.classifier("gpt2", seed=rank)
    trainer = place.trainer(model, tiny.rows(FIRST, 5), options={"callbacks": [Alone]})
    trainer.evaluate(tiny.tokenized(tiny.rows(FIRST, 1)).map(lambda _: {"label": 0}))
    trainer.train()
    return outcome(model)


def failure(place, rows, poison=None, **args):
    """The error, and whether the model is as it was."""
    model = tiny.classifier()
    before, trainer = tiny.weights(model), place.trainer(model, rows, **args)
    if poison:
        model.classifier.register_forward_hook(lambda layer, _, logits: poison(layer, logits))
    try:
        trainer.train()
    except (IncrementalError, RuntimeError) as error:
        return str(error), tiny.same_weights(before, tiny.weights(model))
    return None


def run(folder, start):
    rank, rows, found = int(os.environ["RANK"]), tiny.rows(FIRST, 91), {}

    def own(name, **options):
        """A folder that the other process does not see, as on another node."""
        return Place(
            folder / ("shared" if name == "resumed" else f"node{rank}") / f"{name}{len(options)}", 2, **options
        )

    def breaks(layer, logits):
        if rank == 1 and layer.training == is_in_loop:
            raise RuntimeError("out of order")

    for name, scenario in SCENARIOS.items():
        found[name] = scenario(own(name))
    for name in SHARDED:
        found[f"sharded {name}"] = SCENARIOS[name](own(name, cls=Sharding))
    staying_sharded = sharded.SCENARIOS | {"failures": sharded.failures, "memory": sharded.memory}
    for name, scenario in staying_sharded.items() if sharded.CAN_RUN else ():
        found[name] = scenario(Place(folder / "shared" / name, 2), folder / "models")
    found["continued"] = continued(own("continued"), start)
    found["command"] = command(folder / f"command{rank}", start, 4)
    found["unseeded"] = unseeded(own("unseeded"), rank)
    found["unlabeled"] = unlabeled(own("unlabeled"))
    place, is_in_loop = own("failures"), False
    found["other rows"] = failure(place, rows.select(range(rank, len(rows), 2)))
    found["broken pass"] = failure(place, rows, breaks)
    found["NaN"] = failure(place, rows, lambda layer, logits: logits / (1 - rank * layer.training), max_steps=1)
    torch.save(found, folder / f"rank{rank}.pt")
    torch.distributed.barrier()
    # The other process is left waiting for gradients, and the launcher must end it.
    model, is_in_loop = tiny.classifier(), True
    model.classifier.register_forward_hook(lambda layer, _, logits: breaks(layer, logits))
    place.trainer(model, rows).train()


if __name__ == "__main__":
    run(*map(Path, sys.argv[1:]))
