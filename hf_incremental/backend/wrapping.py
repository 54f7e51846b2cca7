"""DDP, FSDP2 and mixed precision wrap a model for the training loop alone. Before and after it, the model is plain."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import Trainer

from hf_incremental.backend.launches import refuse_other_launches
from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.private import unprepare
from hf_incremental.backend.sharding import WholeModel, is_sharded
from hf_incremental.errors import IncrementalError
from hf_incremental.types import Model


def refuse_unsupported_wrappers(trainer: Trainer) -> None:
    refuse_other_launches(trainer.args)
    fsdp = trainer.accelerator.is_fsdp2 and trainer.accelerator.state.fsdp_plugin
    if is_sharded(trainer.model) or (fsdp and fsdp.cpu_ram_efficient_loading):
        raise IncrementalError(
            "Each process needs the whole model before and after the training loop. Load it without sharding, set "
            "FSDP's `cpu_ram_efficient_loading` to false, and let the trainer shard it."
        )
    if trainer.args.world_size > 1 and trainer.accelerator.split_batches:
        raise IncrementalError("`split_batches` is not supported. Divide the batch size by the number of processes.")


@contextmanager
def wrapping(trainer: Trainer) -> Iterator[WholeModel | None]:
    """Let `Trainer` wrap the model anew, and undo that afterwards. Gives the whole model if it is to be sharded."""
    model = trainer.model
    _unwrap(trainer, model)
    with ExitStack() as undo:
        if trainer.args.world_size > 1 or trainer.accelerator.is_fsdp2:
            # As long as DDP's wrapper lives, autograd expects the head to keep its size.
            undo.callback(trainer.accelerator.free_memory)
        undo.callback(_unwrap, trainer, model)
        yield undo.enter_context(_sharding(trainer)) if trainer.accelerator.is_fsdp2 else None


def _unwrap(trainer: Trainer, model: Model) -> None:
    unprepare(trainer.accelerator, model)
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = model


@contextmanager
def _sharding(trainer: Trainer) -> Iterator[WholeModel]:
    whole = WholeModel(trainer.model)
    given = [list(group["params"]) for group in trainer.optimizer.param_groups] if trainer.optimizer else []
    try:
        plugin = trainer.accelerator.state.fsdp_plugin
        names = plugin.transformer_cls_names_to_wrap or _blocks(trainer.model)
        with replaced(trainer, is_fsdp_enabled=True), replaced(plugin, transformer_cls_names_to_wrap=names):
            yield whole
        whole.gather()
    finally:
        if optimizer := trainer.optimizer:
            # The shards are gone. A user's own optimizer gets its parameters back, for the next task.
            optimizer.state.clear()
            for number, group in enumerate(optimizer.param_groups):
                group["params"] = given[number] if given else []
        whole.restore()


def _blocks(model: Model) -> list[str]:
    """The classes to shard one by one. Accelerate's own choice holds BERT's embeddings, which it then shards twice."""
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    embeddings = set(model.get_input_embeddings().parameters())
    return sorted({type(block).__name__ for block in blocks if embeddings.isdisjoint(block.parameters())})
