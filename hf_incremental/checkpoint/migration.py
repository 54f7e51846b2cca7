"""Read the manifests of earlier formats as the present one."""

from typing import Any


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no ledger and no list of edits. Of those, only an SSFN head's deletions can be told."""
    if manifest["format_version"] > 1:
        return manifest
    ssfn, after = dict(manifest["ssfn"] if manifest["method"] == "ssfn" else {}), len(manifest["tasks"])
    removed = [digest for digest, status in ssfn.pop("digests", {}).items() if status == "removed"]
    edits = [{"kind": "forget", "after": after, "digest": digest} for digest in removed]
    edits += [{"kind": "retire", "after": after, "label": one} for one in ssfn.get("learner", {}).get("retired", ())]
    return manifest | {"format_version": 2, "ssfn": ssfn, "edits": edits, "unlisted": []}
