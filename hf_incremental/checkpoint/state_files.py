"""Write a state's files, read them, and check them against a model."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet
from safetensors.torch import load, save_file

from hf_incremental import __version__
from hf_incremental.checkpoint import contents
from hf_incremental.checkpoint.fingerprint import ADAPTER, Relation, relation
from hf_incremental.checkpoint.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    FOLDER,
    IMPORTANCE,
    LEDGER,
    MANIFEST,
    REPLAY,
    STATISTICS,
    WEIGHTS,
    holds_adapter,
)
from hf_incremental.checkpoint.manifest import FORMAT_VERSION, checksum, file_checksum, parse_manifest, sealed
from hf_incremental.checkpoint.migration import migrated_statistics
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import CheckpointError
from hf_incremental.head import find_head
from hf_incremental.ledger import Ledger
from hf_incremental.state import State
from hf_incremental.types import Model

_TENSOR_FILES = {IMPORTANCE: "importance", STATISTICS: "statistics"}
_DESCRIBED = ("method", "task", "labels", "settings", "tasks", "fingerprint", "norms", "layers", "ssfn", "edits")


def check_state(state: State, model: Model, source: str) -> Relation:
    with reported(f"The incremental state {source} cannot be compared with the model"):
        found = relation(model, state)
    if found is Relation.OTHER and ADAPTER in state.layers:
        raise CheckpointError(
            f"The incremental state {source} belongs to other weights than this model's. It needs its adapter, either "
            "loaded onto the base model that it was trained on, or merged into that. A merge into 4-bit weights can "
            "round an adapter away. If it was fine-tuned further elsewhere, set `rebuild_state`."
        )
    if found is Relation.OTHER:
        raise CheckpointError(
            f"The incremental state {source} belongs to other weights than this model's. Load the model and the state "
            "from one checkpoint, and an SSFN head or a regression without `num_labels`. If the model was fine-tuned "
            "further elsewhere, set `rebuild_state`, which keeps its stored rows and its history."
        )
    for index, (stored, present) in enumerate(zip(state.labels, model_labels(model), strict=False)):
        if stored != present:
            raise CheckpointError(
                f"Output {index} was learned as {stored!r}, but the model calls it {present!r}. Leave its `id2label` "
                "as it is: new labels are added from the rows."
            )
    return found


def check_contents(state: State, model: Model, place: str) -> None:
    """For a state that was read: whether its tensors and rows fit the model."""
    if state.method == "finetune":
        with _unsound(place, MANIFEST):
            contents.check_settings(state.settings)
            contents.check_labels(state.task, state.labels, model)
    with _unsound(place, IMPORTANCE):
        contents.check_importance(state.importance, model)
    with _unsound(place, STATISTICS):
        contents.check_statistics(state.statistics)
        if state.method == "finetune" and state.labels and state.statistics:
            contents.check_label_statistics(state.statistics, len(state.labels), find_head(model).in_features)
            contents.check_pseudo_rehearsal(state.statistics, len(state.labels))
    if len(state.ledger):
        with _unsound(place, LEDGER):
            retired = state.ssfn.get("learner", {}).get("retired", [])
            contents.check_ledger(state.ledger, state.task, [*state.labels, *retired], model)
    if state.replay is not None:
        with _unsound(place, REPLAY):
            contents.check_rows(state.replay, state.task, state.labels, len(state.tasks), model)


def write_state(state: State, model_folder: Path) -> None:
    """`model_folder` holds the model's own files, and nothing else."""
    files = [path.relative_to(model_folder).as_posix() for path in model_folder.rglob("*") if path.is_file()]
    weights = model_folder / (ADAPTER_WEIGHTS if holds_adapter(model_folder) else WEIGHTS)
    folder = model_folder / FOLDER
    with ThreadPoolExecutor(1) as pool:
        weights_checksum = pool.submit(file_checksum, weights)
        checksums = _write_files(state, folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": f"hf_incremental {__version__}",
        **{key: getattr(state, key) for key in ("id", *_DESCRIBED, "lineage")},
        **({"calibration": state.calibration} if state.calibration else {}),
        "unlisted": state.ledger.unlisted,
        "files": sorted(files),
        "weights_checksum": weights_checksum.result(),
        "checksums": checksums,
    }
    (folder / MANIFEST).write_bytes(sealed(manifest))


def _write_files(state: State, folder: Path) -> dict[str, str]:
    """All but the manifest. Returns their checksums."""
    folder.mkdir()
    for name, part in _TENSOR_FILES.items():
        if tensors := getattr(state, part):
            save_file(tensors, folder / name)
    if state.replay is not None and len(state.replay):
        parquet.write_table(state.replay.with_format("arrow")[:], folder / REPLAY)
    if state.labels:
        ledger = pa.Table.from_pandas(state.ledger.rows, contents.LEDGER_SCHEMA, preserve_index=False)
        # Hashes do not compress, and a dictionary of them would only add to their size.
        parquet.write_table(
            ledger.replace_schema_metadata(), folder / LEDGER, use_dictionary=["label", "count", "task"]
        )
    return {path.name: file_checksum(path) for path in sorted(folder.iterdir())}


def read_state(fetch: Callable[[str], bytes], source: str) -> State:
    """`fetch` gives the content of a file in the state's folder."""
    manifest = parse_manifest(fetch(MANIFEST), f"{source}/{MANIFEST}")
    state = State(**{key: manifest[key] for key in (*_DESCRIBED, "calibration") if key in manifest})
    state.lineage, state.saved_id = manifest["lineage"], manifest["id"]
    state.ledger = Ledger(unlisted=_all_tasks(state))
    if ADAPTER_CONFIG in manifest["files"]:
        # The first release did not record which entries are the adapter's.
        state.layers.setdefault(ADAPTER, [])
    # Only these names are ever opened, whatever a manifest lists.
    for name in manifest["checksums"].keys() & {REPLAY, LEDGER, *_TENSOR_FILES}:
        content = fetch(name)
        if checksum(content) != manifest["checksums"][name]:
            raise CheckpointError(
                f"{source}/{name} is truncated or altered: its checksum is not the manifest's. Copy it again."
            )
        with _unsound(source, name):
            if name == REPLAY:
                state.replay = contents.read_rows(content)
            elif name == LEDGER:
                state.ledger = Ledger(contents.read_ledger(content), tuple(manifest["unlisted"]))
            else:
                setattr(state, _TENSOR_FILES[name], load(content))
    state.statistics = migrated_statistics(state.statistics)
    return state


def _all_tasks(state: State) -> tuple[str, ...]:
    """Those of which an absent ledger would list rows."""
    removed = {edit.get("digest") for edit in state.edits} - {""}
    found = (task["digest"] for task in state.tasks if state.labels and task["rows"])
    return tuple(digest for digest in dict.fromkeys(found) if digest not in removed)


def _unsound(place: str, name: str) -> AbstractContextManager[None]:
    return reported(
        f"{place}/{name} cannot be used",
        "Ask its author for a sound checkpoint, or set `incremental_state` to 'none' to go on without the state.",
    )
