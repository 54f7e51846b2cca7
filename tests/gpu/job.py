"""What `accelerate launch` runs on one GPU."""

import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from hf_incremental import IncrementalTrainer
from hf_incremental.sharding import is_sharded
from tests.distributed.job import SHARDED
from tests.distributed.scenarios import SCENARIOS, Place

folder, config = Path(sys.argv[1]), sys.argv[2]


class Checked(IncrementalTrainer):
    def training_step(self, model, *args, **kwargs):
        assert is_sharded(model) if config == "fsdp2" else isinstance(model, DistributedDataParallel)
        return super().training_step(model, *args, **kwargs)


def run(name, **args):
    return SCENARIOS[name](Place(folder / f"{name}{len(args)}", cls=Checked, args={"use_cpu": False, **args}))


found = {name: run(name) for name in SHARDED}
torch.save(found, folder / "found.pt")
for name in ("classifier", "causal_lm", "lora"):
    for key, values in run(name, bf16=True)["weights"].items():
        expected = found[name]["weights"][key]
        assert (values - expected).norm() <= 0.2 * expected.norm() + 0.1, key
