"""DDP and mixed precision wrap a model for the training loop alone. So does FSDP2, unless the model stays sharded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from accelerate.utils import fsdp2_prepare_model
from torch.distributed.tensor import DTensor
from transformers import Trainer

from hf_incremental.architecture import unwrapped
from hf_incremental.backend.launches import refuse_other_launches
from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.private import unprepare
from hf_incremental.backend.sharding import WholeModel, is_sharded, loading_whole_tensors, outermost_unit, reshard
from hf_incremental.errors import IncrementalError
from hf_incremental.types import Model


def refuse_unsupported_wrappers(trainer: Trainer) -> None:
    refuse_other_launches(trainer.args)
    if trainer.args.world_size > 1 and trainer.accelerator.split_batches:
        raise IncrementalError("`split_batches` is not supported. Divide the batch size by the number of processes.")


def place(trainer: Trainer, stays_sharded: bool) -> None:
    """Put a model that the trainer has just got where it is between the training loops of its tasks."""
    fsdp = trainer.accelerator.is_fsdp2 and trainer.accelerator.state.fsdp_plugin
    if stays_sharded and (fsdp or is_sharded(trainer.model)):
        _keep_sharded(trainer)
    elif is_sharded(trainer.model) or (fsdp and fsdp.cpu_ram_efficient_loading):
        raise IncrementalError(
            "Only a language model can stay sharded. For any other, each process needs the whole model before and "
            "after the training loop. Load it without sharding, set FSDP's `cpu_ram_efficient_loading` to false, "
            "and let the trainer shard it."
        )
    elif fsdp:
        # Only the training loop shards the model. `evaluate` would do so for good.
        trainer.is_fsdp_enabled = False
        trainer.model.to(trainer.args.device)


def _keep_sharded(trainer: Trainer) -> None:
    model, args = trainer.model, trainer.args
    if is_sharded(model):
        _check_sharding(trainer)
    if trainer.accelerator.is_fsdp2:
        # Accelerate's kind would rename the parameters, and their importance is stored by name.
        if trainer.accelerator.state.fsdp_plugin.activation_checkpointing:
            setattr(
                args, f"{'activation' if hasattr(args, 'activation_checkpointing') else 'gradient'}_checkpointing", True
            )
        # Accelerate would make a unit of two tied layers, though T5 and BERT have more. They go to the outermost.
        is_tied = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
        hidden = dict.fromkeys(["get_input_embeddings", "get_output_embeddings"] if is_tied else [], lambda: None)
        with _sharding_by_blocks(trainer), replaced(model, **hidden):
            fsdp2_prepare_model(trainer.accelerator, model)
    elif not hasattr(trainer, "is_distributed_loading_by_transformers"):
        raise IncrementalError("This `Trainer` would wrap the shards in DDP. Upgrade Transformers, or turn FSDP2 on.")
    else:
        # `Trainer` then adds no DDP, and averages the gradients of an adapter that was added to the shards.
        trainer.is_distributed_loading_by_transformers = True
    if any(isinstance(one, DTensor) and one.is_cpu and args.device.type != "cpu" for one in model.parameters()):
        raise IncrementalError("FSDP's offloading to the CPU is not supported for language models. Turn it off.")
    outermost_unit(model).set_reshard_after_forward(False, recurse=False)


def _check_sharding(trainer: Trainer) -> None:
    model, args = trainer.model, trainer.args
    settings = getattr(model.config, "distributed_config", None)
    if settings and any((getattr(settings, f"{kind}_size", 1) or 1) > 1 for kind in ("tp", "pp", "ep")):
        raise IncrementalError("Tensor, pipeline and expert parallelism are not supported. Set only `fsdp_size`.")
    if (root := outermost_unit(model)) not in (model, unwrapped(model)):
        raise IncrementalError("Only parts of the model are sharded. Pass the model itself through `fully_shard` too.")
    if trainer.accelerator.is_fsdp2 and (settings or root is not model):
        raise IncrementalError(
            "The model was sharded when it was loaded, or before it got its adapter, and Accelerate's FSDP would shard "
            "it again. Launch without FSDP in Accelerate's configuration and in `TrainingArguments`."
        )
    if not (trainer.accelerator.is_fsdp2 or args.save_strategy == "no" or args.save_only_model):
        raise IncrementalError(
            "`Trainer` cannot checkpoint the optimizer of a model that it did not shard. Set `save_only_model=True` "
            "or `save_strategy='no'`, or turn FSDP2 on in Accelerate's configuration."
        )


@contextmanager
def wrapping(trainer: Trainer) -> Iterator[WholeModel | None]:
    """Let `Trainer` wrap the model anew, and undo that afterwards. Gives the whole model if it is to be sharded."""
    model, is_fsdp = trainer.model, trainer.accelerator.is_fsdp2
    _unwrap(trainer, model)
    with ExitStack() as undo:
        if trainer.args.world_size > 1 or is_fsdp:
            # As long as DDP's wrapper lives, autograd expects the head to keep its size.
            undo.callback(trainer.accelerator.free_memory)
        undo.callback(_unwrap, trainer, model)
        if stays_sharded := is_sharded(model):
            undo.enter_context(_training_shards(trainer))
        yield undo.enter_context(_sharding(trainer)) if is_fsdp and not stays_sharded else None


def _unwrap(trainer: Trainer, model: Model) -> None:
    unprepare(trainer.accelerator, model)
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = model


@contextmanager
def _training_shards(trainer: Trainer) -> Iterator[None]:
    model, state = trainer.model, trainer.accelerator.gradient_state
    # The optimizer must get the shards, which an older `Trainer` does not see to.
    reshard(model)
    with ExitStack() as undo:
        # Gradients that wait for a step's last batch would be whole.
        undo.enter_context(replaced(state, plugin_kwargs=state.plugin_kwargs | {"sync_each_batch": True}))
        undo.enter_context(loading_whole_tensors(model))
        if trainer.accelerator.is_fsdp2:
            # Sharding has renamed the blocks' classes, and Accelerate would look for them again.
            undo.enter_context(replaced(trainer.accelerator.state.fsdp_plugin, transformer_cls_names_to_wrap=[]))
        yield
    reshard(model)


@contextmanager
def _sharding(trainer: Trainer) -> Iterator[WholeModel]:
    whole = WholeModel(trainer.model)
    given = [list(group["params"]) for group in trainer.optimizer.param_groups] if trainer.optimizer else []
    try:
        with replaced(trainer, is_fsdp_enabled=True), _sharding_by_blocks(trainer):
            yield whole
        whole.gather()
    finally:
        if optimizer := trainer.optimizer:
            # The shards are gone. A user's own optimizer gets its parameters back, for the next task.
            optimizer.state.clear()
            for number, group in enumerate(optimizer.param_groups):
                group["params"] = given[number] if given else []
        whole.restore()


def _sharding_by_blocks(trainer: Trainer) -> AbstractContextManager[None]:
    """Accelerate's own choice of classes to shard one by one holds BERT's embeddings, which it then shards twice."""
    model, plugin = trainer.model, trainer.accelerator.state.fsdp_plugin
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    embeddings = set(model.get_input_embeddings().parameters())
    names = sorted({type(block).__name__ for block in blocks if embeddings.isdisjoint(block.parameters())})
    return replaced(plugin, transformer_cls_names_to_wrap=plugin.transformer_cls_names_to_wrap or names)
