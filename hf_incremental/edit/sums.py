"""Add and subtract the summed statistics of SSFN heads."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

from hf_incremental.checkpoint.fingerprint import fingerprinted
from hf_incremental.checkpoint.locate import attach, find_state
from hf_incremental.data import Inference
from hf_incremental.data.digests import REMOVED
from hf_incremental.errors import IncrementalError
from hf_incremental.ssfn.strategy import feed, open_learner, solved
from hf_incremental.state import State
from hf_incremental.tasks import task_type
from hf_incremental.types import Collator, DatasetLike, Model, Processor


def forget_rows(
    model: Model,
    dataset: DatasetLike,
    processing_class: Processor | None = None,
    data_collator: Collator | None = None,
    progress: str | None = None,
) -> None:
    """Make an SSFN model the one that it would be without these examples.

    Args:
        model: It is changed in place, with its state.
        dataset, processing_class, data_collator: The examples as they were learned.
        progress: The name of a progress bar, if one is wanted.

    Example:
        >>> forget_rows(model, withdrawn_rows, tokenizer)
    """
    state = _ssfn_state(model, "Rows can be removed only from", "A fine-tuned model can retire a whole label.")
    examples, learner = task_type(model, data_collator).encode(dataset, processing_class), open_learner(model, state)
    if unknown := examples.labels().difference(state.ssfn["learner"]["labels"]):
        raise IncrementalError(f"The model has no rows labelled {min(unknown)!r}. Give labels their present names.")
    these, digests = examples.digest, state.ssfn["digests"]
    if digests.get(these.digest) == REMOVED:
        raise IncrementalError("These rows were already removed, and would be subtracted twice. Nothing was changed.")
    # In the precision of the task that they most likely came in, so that the same numbers leave the sums as entered.
    origin = max(reversed(state.tasks), key=these.share_of)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=origin["bfloat16"]):
        feed(Inference(model, shows_progress=True), examples, learner.remove, progress)
    attach(model, fingerprinted(solved(learner, state, digests | {these.digest: REMOVED}), model))
    if these.digest not in digests:
        logging.getLogger(__name__).warning(
            "These rows are not one whole task, and the head stores no rows to check them against. The result is "
            "right only if each was learned with this label, and has not been removed before."
        )


def merge_models(model: Model, others: Model | Iterable[Model], base: Model | None = None) -> None:
    """Make an SSFN model the one that its own rows and those of `others` would give together.

    Args:
        model: It is changed in place, with its state.
        others: One SSFN model on the same encoder, or several.
        base: The checkpoint that they all continued from, if any. Its examples then count once.

    Example:
        >>> merge_models(ours, [theirs], base=last_month)
    """
    others = [others] if isinstance(others, torch.nn.Module) else list(others)
    refusal = "Merging works only on", "Teach one model the other's rows."
    state, theirs = _ssfn_state(model, *refusal), [_ssfn_state(other, *refusal) for other in others]
    start = None if base is None else _ssfn_state(base, *refusal)
    shared, inherited = ([task["digest"] for task in start.tasks], start.ssfn["digests"]) if start else ([], {})
    tasks, changed = state.tasks[: len(shared)], dict[str, str]()
    for own in (state, *theirs):
        if [task["digest"] for task in own.tasks[: len(shared)]] != shared or inherited.keys() - own.ssfn[
            "digests"
        ].keys():
            raise IncrementalError("One of the models did not continue from the base. Name their common checkpoint.")
        changes = own.ssfn["digests"].items() - inherited.items()
        if changes & changed.items():
            raise IncrementalError(
                "Two of the models have learned or removed the same rows, which would count twice. Name the latest "
                "checkpoint that they share as `base`."
            )
        missing = set(start.labels if start else ()) - set(own.ssfn["learner"]["labels"])
        if missing and REMOVED not in dict(changes).values():
            raise IncrementalError(
                f"One of the models has renamed the base's label {min(missing)!r}. Merge under the old name, and "
                "rename afterwards."
            )
        changed.update(changes)
        # A branch measured its own model, and numbered the tasks its own way.
        measured = () if own is state else ("retention", "forgetting")
        tasks += [{key: task[key] for key in task if key not in measured} for task in own.tasks[len(shared) :]]
    learner, common = open_learner(model, state), open_learner(base, start) if base and start else None
    for other, own in zip(others, theirs, strict=True):
        learner.merge(open_learner(other, own), common)
    attach(model, fingerprinted(solved(learner, replace(state, tasks=tasks), inherited | changed), model))


def _ssfn_state(model: Model, problem: str, advice: str) -> State:
    state = find_state(model)
    if state is None or state.method != "ssfn":
        name = model.config.name_or_path or "this model"
        raise IncrementalError(f"{problem} trained SSFN heads, and {name} has none. {advice}")
    return state
