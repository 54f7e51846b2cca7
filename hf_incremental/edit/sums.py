"""Add and subtract the summed statistics of SSFN heads."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

from hf_incremental.checkpoint.fingerprint import fingerprinted
from hf_incremental.checkpoint.locate import attach, find_state
from hf_incremental.data import Inference
from hf_incremental.data.changes import copies_of
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import has_labels
from hf_incremental.data.unlisted import recognised
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.ledger import Entry, Ledger, hashes
from hf_incremental.ssfn.model_learner import SSFNLearner
from hf_incremental.ssfn.strategy import feed, open_learner, solved, subtract
from hf_incremental.state import State, steps_of
from hf_incremental.tasks import task_type
from hf_incremental.tasks.head import HeadTask
from hf_incremental.types import Collator, DatasetLike, Model, Processor


def forget_rows(
    model: Model,
    dataset: DatasetLike,
    processing_class: Processor | None = None,
    data_collator: Collator | None = None,
    progress: str | None = None,
    note: str | None = None,
) -> int:
    """Make an SSFN model the one that it would be without these inputs, however often and as whatever it learned them.

    Args:
        model: It is changed in place, with its state.
        dataset, processing_class, data_collator: The examples. Those that the model has not learned are passed over.
        progress: The name of a progress bar, if one is wanted.
        note: A remark for the history.

    Returns:
        The number of learned rows that were removed.

    Example:
        >>> forget_rows(model, withdrawn_rows, tokenizer)
        12
    """
    state = _ssfn_state(model, "Rows can be removed only from", "A fine-tuned model can retire a whole label.")
    examples, learner = _examples(model, dataset, processing_class, data_collator), open_learner(model, state)
    inputs, ledger = hashes(examples.inputs.identities), state.ledger
    if ledger.unlisted and () not in examples.targets:
        ledger = recognised(examples, examples.targets, state, is_quiet=True)
    listed = ledger.entries(inputs)
    entries = listed + (_unchecked(examples, ledger, state) if ledger.unlisted else [])
    if not entries:
        return 0
    subtract(learner, Inference(model, shows_progress=True), examples, entries, state, progress)
    ledger, gone = ledger.minus(inputs, listed), copies_of(examples, entries)
    if ledger.unlisted:
        ledger = ledger.with_removed(hashes(gone.inputs.identities))
    state = replace(state, ledger=ledger).edited("forget", note, rows=len(gone), digest=gone.digest.digest)
    attach(model, fingerprinted(solved(learner, state), model))
    return len(gone)


def merge_models(
    model: Model,
    others: Model | Iterable[Model],
    base: Model | None = None,
    dataset: DatasetLike | None = None,
    processing_class: Processor | None = None,
    note: str | None = None,
) -> None:
    """Make an SSFN model the one that its own rows and those of `others` would give together, each counted once.

    Args:
        model: It is changed in place, with its state.
        others: One SSFN model on the same encoder, or several. Where labels conflict, the later model's hold.
        base: The checkpoint that they all continued from, if any.
        dataset, processing_class: Examples that include all which several of the models have learned or removed since
            `base`, if there are such. Sums hold no single row, so these must be read to be taken out.
        note: A remark for the history.

    Example:
        >>> merge_models(ours, [theirs], base=last_month)
    """
    others = [others] if isinstance(others, torch.nn.Module) else list(others)
    refusal = "Merging works only on", "Teach one model the other's rows."
    state, theirs = _ssfn_state(model, *refusal), [_ssfn_state(other, *refusal) for other in others]
    start = State("ssfn", state.task, [], {}, []) if base is None else _ssfn_state(base, *refusal)
    _check_branches([state, *theirs], start)
    learner, common = open_learner(model, state), open_learner(base, start) if base else None
    merged, excess = state, Ledger()
    for other, own in zip(others, theirs, strict=True):
        learner.merge(open_learner(other, own), common)
        ledger, more = merged.ledger.merged(own.ledger, start.ledger)
        merged, excess = replace(_with_history(merged, own, start), ledger=ledger), excess + more
    if excess.inputs().size:
        examples = None if dataset is None else _examples(model, dataset, processing_class, None)
        _settle(learner, excess, examples, merged)
    attach(model, fingerprinted(solved(learner, merged.edited("merge", note, models=len(others) + 1)), model))


def _examples(model: Model, dataset: DatasetLike, processor: Processor | None, collator: Collator | None) -> Examples:
    """The ledger knows their labels, so they need none."""
    task = task_type(model, collator)
    inputs = task.inputs(dataset, processor)
    assert isinstance(task, HeadTask)
    return task.labelled(inputs) if has_labels(inputs) else Examples(task, inputs, [()] * len(inputs), task.names)


def _unchecked(examples: Examples, ledger: Ledger, state: State) -> list[Entry]:
    """The examples that only a task outside the ledger can have brought."""
    inputs = hashes(examples.inputs.identities)
    positions = (~ledger.knows(inputs) & ~ledger.has_removed(inputs)).nonzero()[0].tolist()
    if not positions or any(edit.get("digest") == examples.digest.digest for edit in state.edits):
        return []
    if () in examples.targets:
        raise DataError("The checkpoint's ledger lacks some of what it has learned, so these rows need their labels.")
    if unknown := (rest := examples.only(positions)).labels().difference(state.ssfn["learner"]["labels"]):
        raise IncrementalError(f"The model has no rows labelled {min(unknown)!r}. Give labels their present names.")
    logging.getLogger(__name__).warning(
        f"The checkpoint has no ledger of some tasks, so {len(positions):,} of these rows cannot be checked. The "
        "result is right only if each was learned with this label."
    )
    origin = max(
        (task for task in reversed(state.tasks) if task["digest"] in ledger.unlisted), key=rest.digest.share_of
    )
    return [Entry(at, examples.targets[at], 1, origin["digest"]) for at in positions]


def _check_branches(branches: list[State], base: State) -> None:
    unlisted, tasks, edits = list[str](), len(base.tasks), len(base.edits)
    for own in branches:
        if steps_of(own.tasks[:tasks], own.edits[:edits]) != steps_of(base.tasks, base.edits):
            raise IncrementalError("One of the models did not continue from the base. Name their common checkpoint.")
        if moved := [edit["label"] for edit in own.edits[edits:] if "to" in edit and edit["label"] in base.labels]:
            raise IncrementalError(
                f"One of the models has renamed the base's label {moved[0]!r}. Merge under the old name, and rename "
                "afterwards."
            )
    if not any(own.ledger.unlisted for own in (base, *branches)):
        return
    # Without all of the ledgers, only whole sets of rows can be compared.
    for own in branches:
        unlisted += {change.get("digest") or "" for change in own.tasks[tasks:] + own.edits[edits:]} - {""}
    if len(set(unlisted)) < len(unlisted):
        raise IncrementalError(
            "Two of the models have learned or removed the same rows, which would count twice. Name the latest "
            "checkpoint that they share as `base`."
        )


def _with_history(state: State, branch: State, base: State) -> State:
    # A branch measured its own model, and numbered the tasks its own way.
    tasks = [{key: task[key] for key in task if key not in ("retention", "forgetting")} for task in branch.tasks]
    shift = len(state.tasks) - len(base.tasks)
    edits = [edit | {"after": edit["after"] + shift} for edit in branch.edits[len(base.edits) :]]
    return replace(state, tasks=state.tasks + tasks[len(base.tasks) :], edits=state.edits + edits)


def _settle(learner: SSFNLearner, excess: Ledger, examples: Examples | None, state: State) -> None:
    """Take out what the sums hold too often, and put back what they have lost twice."""
    entries = excess.entries(hashes(examples.inputs.identities)) if examples else []
    if not examples or (missing := len(excess.inputs()) - len({entry.position for entry in entries})):
        raise IncrementalError(
            f"Two of the models have learned or removed the same rows ({len(excess.inputs()):,}), which would count "
            "twice. Name the latest checkpoint that they share as `base`, and give `dataset` the rows that they share "
            "beyond it." + (f" It now lacks {missing:,} of them." if examples else "")
        )
    inference = Inference(learner.model)
    lacking = [entry._replace(copies=-entry.copies) for entry in entries if entry.copies < 0]
    feed(inference, copies_of(examples, lacking), learner.add, None)
    subtract(learner, inference, examples, [entry for entry in entries if entry.copies > 0], state)


def _ssfn_state(model: Model, problem: str, advice: str) -> State:
    state = find_state(model)
    if state is None or state.method != "ssfn":
        name = model.config.name_or_path or "this model"
        raise IncrementalError(f"{problem} trained SSFN heads, and {name} has none. {advice}")
    return state
