"""manifest.json: what it holds, and the checksums that seal it."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from hf_incremental.checkpoint.history import are_sound_edits, is_sound_history
from hf_incremental.checkpoint.layout import as_object
from hf_incremental.checkpoint.migration import migrated
from hf_incremental.errors import CheckpointError

FORMAT_VERSION = 2
# Each entry's type, and that of its items.
_ENTRIES: dict[str, tuple[type, type]] = {
    "id": (str, str),
    "method": (str, str),
    "task": (str, str),
    "labels": (list, str),
    "settings": (dict, object),
    "tasks": (list, dict),
    "fingerprint": (list, str),
    "ssfn": (dict, object),
    "lineage": (dict, object),
    "files": (list, str),
    "weights_checksum": (str, str),
    "checksums": (dict, str),
}


def sealed(manifest: dict[str, Any]) -> bytes:
    """The file's content, with its own checksum."""
    # Through JSON first, which turns every key into a string, as the reader will see it.
    plain = json.loads(json.dumps(manifest))
    plain["checksum"] = _own_checksum(plain)
    # A line for each entry: one for each number would double the size.
    lines = (f" {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in plain.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def parse_manifest(content: bytes, name: str) -> dict[str, Any]:
    try:
        manifest = dict(json.loads(content))
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(f"{name} is not a readable manifest ({error!r}). Copy it again.") from None
    if newer:
        raise CheckpointError(
            f"{name} has format version {manifest['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade hf_incremental."
        )
    if manifest.pop("checksum", None) != _own_checksum(manifest):
        raise CheckpointError(f"{name} is altered: its content does not match its own checksum. Copy it again.")
    if not (entry := _malformed(manifest)):
        manifest = migrated(manifest)
        entry = _malformed_since_format_2(manifest)
    if entry:
        raise CheckpointError(f"{name} was not written by hf_incremental: its {entry!r} is missing or malformed.")
    return manifest


def _malformed(manifest: dict[str, Any]) -> str | None:
    for key, (kind, item_kind) in _ENTRIES.items():
        value: Any = manifest.get(key)
        if not _is_all(value, kind, item_kind):
            return key
    sound = {
        "method": manifest["method"] in ("finetune", "ssfn"),
        "labels": len(set(manifest["labels"])) == len(manifest["labels"]),
        "tasks": is_sound_history(manifest["tasks"], manifest["method"] == "ssfn"),
        "fingerprint": manifest["fingerprint"]
        and all(e.partition(":")[0].isdecimal() for e in manifest["fingerprint"]),
        "ssfn": manifest["method"] != "ssfn"
        or (
            isinstance(learner := manifest["ssfn"].get("learner"), dict)
            and _is_all(learner.get("retired", []), list, str)
            and isinstance(manifest["ssfn"].get("digests", {}), dict)
        ),
        "norms": _is_all(norms := manifest.get("norms", {}), dict, list)
        and all(_is_all(values, list, float) for values in norms.values()),
        "calibration": "calibration" not in manifest or _is_calibration(manifest["calibration"]),
        "layers": _is_all(layers := manifest.get("layers", {}), dict, list)
        and all(_is_all(lines, list, str) for lines in layers.values()),
        "lineage": _is_all(manifest["lineage"].get("ancestors"), list, str),
    }
    return next((key for key, holds in sound.items() if not holds), None)


def _is_calibration(entry: Any) -> bool:
    if not (isinstance(entry, dict) and isinstance(entry.get("version"), str) and "rule" in entry):
        return False
    terms = () if entry["rule"] is None else ("length_weight", "ceiling", "distance_weight", "threshold")
    numbers = [entry.get("temperature"), *map(as_object(entry["rule"]).get, terms)]
    return all(isinstance(one, float) and math.isfinite(one) for one in numbers) and entry["temperature"] > 0


def _malformed_since_format_2(manifest: dict[str, Any]) -> str | None:
    if not are_sound_edits(manifest.get("edits"), len(manifest["tasks"])):
        return "edits"
    return None if _is_all(manifest.get("unlisted"), list, str) else "unlisted"


def _is_all(value: Any, kind: type, item_kind: type) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, kind) and all(isinstance(item, item_kind) for item in items)


def _own_checksum(manifest: dict[str, Any]) -> str:
    """Of the content, so that a change of line endings does no harm."""
    return checksum(json.dumps(manifest, sort_keys=True).encode())


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
