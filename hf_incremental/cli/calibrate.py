"""`hf-incremental calibrate`."""

import argparse
from collections import Counter
from dataclasses import replace
from typing import TextIO

import numpy as np
import torch
from torch import Tensor

from hf_incremental.checkpoint.locate import attach
from hf_incremental.cli.data import in_chunks, read_labelled
from hf_incremental.cli.destination import Destination
from hf_incremental.cli.summary import counted, tell
from hf_incremental.data.digests import OVERLAP
from hf_incremental.data.examples import Examples
from hf_incremental.errors import DataError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.ledger import hashes
from hf_incremental.serving.calibration import ScopeScore, calibration_error, fit_calibration
from hf_incremental.serving.predictor import decoder_of
from hf_incremental.serving.torch_runtime import TorchRuntime
from hf_incremental.state import State


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    if not 0 <= arguments.reject < 1:
        raise IncrementalError(f"Expected --reject to be a fraction below 1, such as 0.05, but got {arguments.reject}.")
    output = Destination(arguments)
    runtime = TorchRuntime(arguments.model, arguments.base_model, calibrated=False)
    decoder_of(runtime, "calibrate")
    if (state := runtime.state) is None:
        raise IncrementalError(
            f"{arguments.model} has no incremental state to store a calibration in. Run `hf-incremental prepare` first."
        )
    output.check_model(runtime.model)
    rows, labels = read_labelled(arguments, runtime.description)
    _check_held_out(runtime.task.encode(rows.add_column("label", labels), runtime.processor), state)
    learned = runtime.learned_labels()
    ids = {label: id for id, label in enumerate(runtime.description.labels) if label in learned}
    targets = torch.tensor([ids.get(label, -1) for label in labels])
    if not (known := targets >= 0).any():
        raise DataError(f"No row of {arguments.data} has one of the model's labels, which are {quoted(learned, 5)}.")
    if missing := sorted(set(learned).difference(labels)):
        tell([f"No row has the labels {quoted(missing, 5)}, so theirs may be rejected more or less often."])
    found = [runtime.run(chunk) for chunk in in_chunks(rows, "Calibrating")]
    logits = torch.from_numpy(np.array([row for one in found for row in one.logits]))
    features = torch.from_numpy(np.array([row for one in found for row in one.features]))
    fitted = fit_calibration(state, logits[known], features[known], targets[known], arguments.reject)
    attach(runtime.model, replace(state, calibration=fitted).edited("calibrate", None))
    output.save(runtime.model, runtime.processor)

    hits = logits.argmax(1) == targets
    before, after = (calibration_error(logits[known] / one, hits[known]) for one in (1, fitted["temperature"]))
    lines = [
        f"Calibrated on {counted(int(known.sum()))}, and saved to {output.path}",
        f"  Probabilities: off by {after:.1%} on average, and by {before:.1%} before",
    ]
    if rule := fitted["rule"]:
        rejected = ScopeScore(state, rule)(logits, features) < rule["threshold"]
        lines.append(f"  Rejected:      {_share(rejected[known])} of these rows")
        lines.append(
            f"  Accuracy:      {_share(hits[known & ~rejected])} on the rest, and {_share(hits[known])} on all"
        )
        if not known.all():
            others = counted(int((~known).sum()))
            lines.append(f"  Out of scope:  {_share(rejected[~known])} rejected, of {others} with other labels")
    print("\n".join(lines), file=results)


def _check_held_out(rows: Examples, state: State) -> None:
    """As far as a state can tell, from its ledger, or else its tasks' digests, samples of hashes and stored rows."""
    stored, present = state.replay.to_list() if state.replay else [], set(rows.inputs.identities)
    listed = Counter(entry.task for entry in state.ledger.entries(hashes(rows.inputs.identities)))
    for number, task in enumerate(state.tasks, 1):
        own = rows.from_records([record for record in stored if record["task"] == number and not record["held_out"]])
        share = rows.digest.share_of(task)
        if len(own):
            share = sum(identity in present for identity in own.inputs.identities) / len(own)
        if listed.total() >= OVERLAP * len(rows) and listed.most_common(1)[0][0] == task["digest"]:
            share = 1.0
        if rows.digest.digest == task["digest"] or share >= OVERLAP:
            raise DataError(
                f"The model has seen these rows in task {number}, and is surer of them than of new ones, of which "
                "far too many would be rejected. Calibrate it on rows that it was not trained or prepared on."
            )


def _share(flags: Tensor) -> str:
    return f"{flags.double().mean():.1%}"
