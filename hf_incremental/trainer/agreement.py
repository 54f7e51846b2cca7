"""Keep the processes' copies of a task the same, whatever their seeds, disks and processors."""

import hashlib
import json
from dataclasses import replace

from torch.distributed.tensor import DTensor

from hf_incremental.architecture import is_ssfn
from hf_incremental.backend.distributed import copy_from_main, from_main, gathered, process_count
from hf_incremental.backend.sharding import reshard
from hf_incremental.checkpoint.locate import attached, learned_labels
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import DataError
from hf_incremental.head import note_untrained
from hf_incremental.state import State
from hf_incremental.tasks import task_type
from hf_incremental.types import Model


def same_weights(model: Model) -> None:
    """Give every process the main one's. Without a seed, each has drawn its own head or adapter."""
    reshard(model)
    if process_count() == 1:
        return
    has_head = task_type(model).has_head and not is_ssfn(model)
    learned = set(from_main(learned_labels(model, attached(model)))) if has_head else set()
    copy_from_main(values for values in (*model.parameters(), *model.buffers()) if not isinstance(values, DTensor))
    if has_head and not attached(model):
        note_untrained(model, [label for label in model_labels(model) if label not in learned])


def check_same_task(state: State | None, examples: Examples) -> None:
    if process_count() == 1:
        return
    digest = hashlib.sha256(json.dumps([examples.lengths.tolist(), examples.targets]).encode()).digest()
    if len(set(gathered((state and state.id, digest)))) > 1:
        raise DataError(
            "The processes were given different rows or checkpoints. Give each the same checkpoint, and all the rows "
            "in the same order: the trainer shares them out."
        )


def same_state(state: State) -> State:
    """Each process has chosen its examples, and processors of different kinds may round differently."""
    if process_count() == 1:
        return state
    # The importance is large, and the same already: it comes from one sum over the processes.
    return replace(from_main(replace(state, importance={})), importance=state.importance)
