"""Read the files of earlier formats as the present one."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no ledger and no list of edits. Of those, only an SSFN head's deletions can be told."""
    if manifest["format_version"] > 1:
        return manifest
    ssfn, after = dict(manifest["ssfn"] if manifest["method"] == "ssfn" else {}), len(manifest["tasks"])
    removed = [digest for digest, status in ssfn.pop("digests", {}).items() if status == "removed"]
    edits = [{"kind": "forget", "after": after, "digest": digest} for digest in removed]
    edits += [{"kind": "retire", "after": after, "label": one} for one in ssfn.get("learner", {}).get("retired", ())]
    return manifest | {"format_version": 2, "ssfn": ssfn, "edits": edits, "unlisted": []}


def migrated_statistics(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 may describe a veto, which lives in the weights and so goes on working. Its Gaussians are those of the
    model without it, so the next task makes them anew."""
    has_veto = any(name.startswith("veto.") for name in tensors)
    return {name: tensor for name, tensor in tensors.items() if not has_veto or name in ("counts", "recalled")}
