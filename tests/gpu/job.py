"""What `accelerate launch` runs on one GPU."""

import os
import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from hf_incremental import IncrementalTrainer
from hf_incremental.backend.sharding import is_sharded
from tests.distributed.job import SHARDED
from tests.distributed.scenarios import SCENARIOS, Place

folder, config = Path(sys.argv[1]), sys.argv[2]


class Checked(IncrementalTrainer):
    def training_step(self, model, *args, **kwargs):
        assert is_sharded(model) if config == "fsdp2" else isinstance(model, DistributedDataParallel)
        return super().training_step(model, *args, **kwargs)


def run(name, **args):
    backend = {"ddp_backend": "gloo"} if config == "ddp" else {}
    processes = int(os.environ["WORLD_SIZE"])
    return SCENARIOS[name](
        Place(folder / f"{name}{len(args)}", processes, Checked, {"use_cpu": False} | backend | args)
    )


found = {name: run(name) for name in (SHARDED if config == "fsdp2" else ["classifier", "causal_lm", "tagger", "ssfn"])}
if os.environ["RANK"] == "0":
    torch.save(found, folder / "found.pt")
for key, values in run("causal_lm", bf16=True)["weights"].items():
    expected = found["causal_lm"]["weights"][key]
    assert (values - expected).norm() <= 0.2 * expected.norm(), key
