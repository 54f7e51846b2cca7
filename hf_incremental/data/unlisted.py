"""Recognise the rows of tasks that a ledger lacks, as far as the rest of a state tells them."""

import logging
from collections.abc import Sequence
from typing import Any

from hf_incremental.data.digests import OVERLAP
from hf_incremental.data.examples import Examples
from hf_incremental.data.stored import stored_identity
from hf_incremental.ledger import Ledger, hashes
from hf_incremental.state import State

logger = logging.getLogger(__name__)


def recognised(examples: Examples, targets: Sequence[Any], state: State, is_quiet: bool = False) -> Ledger:
    """The state's ledger, with its stored examples, and with each task whose rows stand together among `examples`, as
    they do in an export that has only grown. `targets` are theirs under the labels' present names."""
    ledger, digest, inputs = state.ledger, examples.digest, hashes(examples.inputs.identities)
    tasks = [(number, task) for number, task in enumerate(state.tasks, 1) if task["digest"] in ledger.unlisted]
    # Otherwise there is no telling which of a task's rows still count.
    is_intact = not any(edit["kind"] == "forget" for edit in state.edits)
    is_intact = is_intact and not any(task.get("rows_corrected") for _, task in tasks)
    for number, task in tasks:
        run = digest.run_of(task) if is_intact or task["rows"] == len(examples) else ()
        run = [at for at in run if targets[at] is not None]
        found = [targets[at] for at in run]
        if run and all(set(state.labels).issuperset(examples.task_type.labels_of(target)) for target in found):
            # An SSFN head's sums hold a row as often as tasks have brought it.
            listed = ledger.plus if state.method == "ssfn" else ledger.at_least
            ledger = listed(inputs[run], found, task["digest"]).listing([task["digest"]])
        elif (share := digest.share_of(task)) >= OVERLAP and not is_quiet:
            logger.warning(
                f"About {share:.0%} of the rows of task {number} are in this task too, and will count twice."
            )
    stored = [record for record in state.replay.to_list() if record["task"]] if state.replay else []
    ledger = ledger.at_least(hashes(list(map(stored_identity, stored))), [record["label"] for record in stored], "")
    if ledger.unlisted and not is_quiet:
        rows = sum(task["rows"] for _, task in tasks if task["digest"] in ledger.unlisted)
        logger.warning(
            f"The checkpoint has no ledger of {rows:,} rows that it has learned. If they come again, they count twice, "
            "and their labels cannot be corrected. To list them, give `learn` each task's original file again."
        )
    return ledger
