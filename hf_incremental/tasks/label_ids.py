"""Stop a task whose label ids plainly mean something else to the model than to the data."""

import logging
from collections import defaultdict
from statistics import fmean, median

import torch

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.changes import Changes
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import has_ids, in_order, is_placeholder
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.errors import DataError
from hf_incremental.files.table import quoted
from hf_incremental.head import displaced_labels
from hf_incremental.strategies.context import TaskContext

# A label of fewer rows is not checked.
MIN_ROWS, ROWS_PER_LABEL = 10, 32
# A label that the model has merely learned badly still gets about its share of the probability.
SHARE_OF_CHANCE, RECALL = 0.25, 0.1
SURE = 0.9


def check_label_ids(changes: Changes, inputs: DatasetInputs, context: TaskContext) -> None:
    if context.config.trust_label_ids:
        return
    # A correction is unlike what the model has learned. With ids, though, many of them mean another numbering.
    examples = changes.new if has_ids(inputs) else changes.new.without(changes.corrected)
    # A known row shows that its label still means the same.
    confirmed = changes.known_labels()
    old = set(context.learned).difference(examples.task_type.background)
    displaced = {new: label for new, label in (displaced_labels(context.model) or {}).items() if new not in old}
    numbers = {label for label in (old - confirmed) & examples.labels() if label.isdecimal() or has_ids(inputs)}
    watched = {label: label for label in numbers} | displaced
    found = _probabilities(examples, watched, old, context) if len(old) > 1 else {}
    if renamed := [label for label in found if label in displaced and median(found[label]) > SURE]:
        raise DataError(
            f"The model has learned the rows of {renamed[0]!r} as {displaced[renamed[0]]!r}, whose id that name now "
            "has. To rename a label, load the model without `id2label` and call `rename_label`. If they do differ, "
            "list the model's own labels in `id2label` too."
        )
    missed = [label for label in numbers & found.keys() if fmean(value > 0.5 for value in found[label]) < RECALL]
    wrong = [label for label in missed if median(found[label]) < SHARE_OF_CHANCE / len(old)]
    is_wrong = len(wrong) > 1 or (wrong and examples.labels().difference(context.learned))
    if is_wrong and has_ids(inputs):
        raise DataError(
            f"Integer labels are the model's own ids, but the rows with the ids of {quoted(sorted(wrong), 5)} are "
            "nothing like what it has learned under those names. If you have numbered the labels anew, pass that "
            "numbering as `id2label` when you load the model, and give new classes new ids. To go on all the same, "
            "give the labels by name, or set `trust_label_ids`."
        )
    advice = "If the numbers start again for new classes, give those classes names, or numbers that are not in use."
    if is_wrong:
        raise DataError(
            f"The rows labelled {quoted(in_order(wrong), 5)} are nothing like what the model has learned under those "
            f"numbers. {advice} If they are the same classes, set `trust_label_ids`."
        )
    # With few labels or rows, a new class may well pass for the old one of its number.
    if shared := in_order(label for label in numbers if label.isdecimal() or is_placeholder(label)):
        logging.getLogger(__name__).warning(
            f"Rows labelled {quoted(shared, 5)} are added to the model's labels of the same numbers. {advice}"
        )


def _probabilities(
    examples: Examples, watched: dict[str, str], old: set[str], context: TaskContext
) -> dict[str, list[float]]:
    """For examples of each key of `watched`, the probability of its value among the `old` labels."""
    task, names = examples.task_type, examples.names
    labels = (watched.keys() & task.labels_of(target) for target in examples.targets)
    groups = [min(found, default=None) for found in labels]
    order = [at for at in shuffled(len(examples)) if groups[at] is not None]
    sample = [at for at, turn in zip(order, turns(groups[at] for at in order), strict=True) if turn < ROWS_PER_LABEL]
    is_old = torch.tensor([name in old for name in names])
    columns = torch.tensor([names.index(watched.get(name, name)) for name in names] if sample else [])

    def of_batch(batch: Batch) -> list[list[tuple[int, float]]]:
        logits, given = task.outputs(context.model, batch)["logits"].float().cpu(), batch["labels"].cpu()
        given = given > 0 if given.is_floating_point() else given[..., None] == torch.arange(len(names))
        pairs = zip(given, logits.masked_fill(~is_old, -torch.inf).softmax(-1)[..., columns], strict=True)
        return [list(zip(own.nonzero()[:, -1].tolist(), values[own].tolist(), strict=True)) for own, values in pairs]

    found = defaultdict(list)
    for pairs in context.inference.map(examples.only(sample), of_batch) if sample else ():
        for label, probability in pairs:
            found[names[label]].append(probability)
    return {label: values for label, values in found.items() if label in watched and len(values) >= MIN_ROWS}
