"""Stop a task whose label ids plainly mean something else to the model than to the data."""

from collections import defaultdict
from statistics import median

import torch

from hf_incremental.data import Batch, DatasetInputs
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import has_ids
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.errors import DataError
from hf_incremental.files.table import quoted
from hf_incremental.head import displaced_labels
from hf_incremental.strategies.context import TaskContext

MIN_ROWS, ROWS_PER_LABEL = 10, 32
# A label that the model has merely learned badly still gets about its share of the probability.
SHARE_OF_CHANCE, RECALL = 0.25, 0.1
SURE = 0.9


def check_label_ids(examples: Examples, inputs: DatasetInputs, context: TaskContext) -> None:
    old = set(context.learned).difference(examples.task_type.background)
    displaced = {new: label for new, label in (displaced_labels(context.model) or {}).items() if new not in old}
    watched = ({label: label for label in old} if has_ids(inputs) else {}) | displaced
    found = _probabilities(examples, watched, old, context) if len(old) > 1 else {}
    if renamed := [label for label in found if label in displaced and median(found[label]) > SURE]:
        raise DataError(
            f"The model has learned the rows of {renamed[0]!r} as {displaced[renamed[0]]!r}, whose id that name now "
            "has. To rename a label, load the model without `id2label` and call `rename_label`. If they do differ, "
            "list the model's own labels in `id2label` too."
        )
    wrong = [
        label
        for label, values in found.items()
        if label in old
        and median(values) < SHARE_OF_CHANCE / len(old)
        and sum(value > 0.5 for value in values) < RECALL * len(values)
    ]
    if len(wrong) > 1 or (wrong and examples.labels().difference(context.learned)):
        raise DataError(
            f"Integer labels are the model's own ids, but the rows with the ids of {quoted(sorted(wrong), 5)} are "
            "nothing like what it has learned under those names. If you have numbered the labels anew, pass that "
            "numbering as `id2label` when you load the model. To go on all the same, give the labels by name."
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
