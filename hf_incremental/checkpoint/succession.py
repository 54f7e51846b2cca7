"""Whether a state may replace the checkpoint in a folder: only if it has made all of that one's changes too."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hf_incremental.checkpoint.layout import FOLDER, MANIFEST, current_version
from hf_incremental.checkpoint.manifest import parse_manifest
from hf_incremental.errors import CheckpointError
from hf_incremental.state import State, steps_of

_EDITS = {
    "forget": "has forgotten rows",
    "retire": "has retired a label",
    "rename": "has renamed a label",
    "merge_labels": "has merged labels",
    "calibrate": "has a calibration",
}


def lost_change(
    folder: Path, state: State | None, upcoming: Sequence[str] = (), only_edits: bool = False
) -> str | None:
    """Words for a change there that `state` lacks, if any. `upcoming` are the digests of tasks that it is about to
    learn. With `only_edits`, only an edit counts, and only in a checkpoint that began with the same task."""
    path = current_version(folder) / FOLDER / MANIFEST
    if not path.exists():
        return None
    try:
        manifest = parse_manifest(path.read_bytes(), str(path))
    except CheckpointError:
        return None if only_edits else "cannot be read, and may hold something"
    if state and manifest["id"] in (state.id, *state.lineage["ancestors"]):
        return None
    ours = Counter([*(steps_of(state.tasks, state.edits) if state else ()), *upcoming])
    tasks = steps_of(manifest["tasks"], [])
    lost = Counter(steps_of(manifest["tasks"], manifest["edits"])) - ours
    if only_edits and not ours.keys() & tasks[:1]:
        return None
    kinds = [edit["kind"] for edit in manifest["edits"] if steps_of([], [edit])[0] in lost]
    if edited := next(filter(None, map(_EDITS.get, kinds)), None):
        return edited
    return "has learned rows" if not only_edits and lost.keys() & tasks else None


def refusal(folder: Path, change: str) -> str:
    return (
        f"The checkpoint in {folder} {change} that the new one has not, and that would be lost. To continue it, start "
        "again from that folder. To replace it, set `overwrite`."
    )
