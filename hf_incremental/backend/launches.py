"""Ways to spread training over devices under which protection would be wrong, or silently off."""

import logging
import os

from accelerate.state import AcceleratorState
from transformers import TrainingArguments

from hf_incremental.errors import IncrementalError

_INSTEAD = "Use DDP or FSDP2, through `accelerate launch` or `torchrun`."


def use_one_gpu(args: TrainingArguments) -> None:
    """`Trainer` would wrap the model in `DataParallel`, whose copies of it no hook or penalty could follow."""
    if args.n_gpu > 1:
        logging.getLogger(__name__).warning(
            f"This process sees {args.n_gpu} GPUs and uses the first, with batches of `per_device_train_batch_size`. "
            "To use them all, start it with `accelerate launch` or `torchrun`."
        )
        args._n_gpu = 1


def refuse_other_launches(args: TrainingArguments) -> None:
    """`args` are those of a trainer that exists."""
    state = AcceleratorState()
    fsdp, parallelism = getattr(state, "fsdp_plugin", None), state.parallelism_config
    if args.deepspeed_plugin is not None or state.distributed_type in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise IncrementalError(
            f"DeepSpeed, Megatron-LM and XLA update the weights where protection cannot reach them. {_INSTEAD}"
        )
    if fsdp and fsdp.fsdp_version != 2:
        raise IncrementalError("FSDP1 hides the parameters in flat buffers. Set FSDP's version to 2.")
    if parallelism and parallelism.non_data_parallel_size > 1:
        raise IncrementalError(f"Tensor, context and sequence parallelism are not supported. {_INSTEAD}")
    if args.n_gpu > 1:
        raise IncrementalError(
            f"One process would drive {args.n_gpu} GPUs through DataParallel, which is not supported. Start one for "
            "each with `accelerate launch` or `torchrun`, or pick one GPU with CUDA_VISIBLE_DEVICES."
        )
    if args.world_size == 1 and (started := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        raise IncrementalError(
            f"{started} processes were started, but each would train and save on its own. On a CPU, set `use_cpu`."
        )
