"""Push a checkpoint's weights, state and card in one commit, and tag it or open a pull request for it."""

import logging
import warnings
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete

from hf_incremental.checkpoint.layout import ADAPTER_CONFIG, CONFIG, FOLDER, STATE_FILES
from hf_incremental.errors import CheckpointError
from hf_incremental.files.table import quoted
from hf_incremental.hub.card import model_card
from hf_incremental.hub.edits import CARD, local_card
from hf_incremental.hub.repository import Commit, Repository, explained, is_weights
from hf_incremental.hub.upload import HASHES, ROWS, Upload

logger = logging.getLogger(__name__)

_CONFLICT = (
    "This model was not continued from the one that the branch holds. Merging replaces that one, and drops what only "
    "it has learned."
)


def push(
    upload: Upload,
    repository: Repository,
    *,
    overwrite: bool = False,
    message: str | None = None,
    metadata: dict[str, Any] | None = None,
) -> CommitInfo:
    """`metadata` goes into the card. Whatever fails, the same call can be made again."""
    if upload.is_adapter and upload.base_model == repository.id:
        raise CheckpointError(f"The adapter would replace its own base model, {repository.id}. Name another.")
    origin = upload.manifest["id"], upload.manifest["lineage"]
    safe = f"The checkpoint is safe in {upload.folder}. The push can be repeated."
    with explained(f"The push to {repository.id} failed", safe), repository.branch_for(*origin) as head:
        if not (overwrite or head.is_fork):
            repository.check_parent(head, *origin)
        if upload.hub_rows == "none" or not (upload.hub_rows == "public" or repository.is_private()):
            upload.withhold_hashes()
        conflict = repository.create_pr and not repository.is_parent(head, *origin)
        commit = _commit(upload, head, metadata or {}, message, _CONFLICT if conflict else None)
    if conflict:
        logger.warning(f"{_CONFLICT} The pull request says so.")
    if head.exports:
        logger.warning(f"{repository.id} keeps weights that this push did not update: {quoted(head.exports, 5)}.")
    if not upload.has_rows:
        _warn_of_earlier_rows(repository, head)
    if HASHES in head.files and not upload.has_ledger:
        logger.warning(f"This commit holds no ledger of learned rows, but earlier commits of {repository.id} still do.")
    if not repository.create_pr:
        with explained(f"The checkpoint is in {repository.id}, but its tag is not", "Push again to add the tag."):
            repository.tag(len(upload.manifest["tasks"]), commit.oid)
    return commit


def _commit(
    upload: Upload, head: Commit, metadata: dict[str, Any], message: str | None, description: str | None
) -> CommitInfo:
    repository, tasks = head.repository, len(upload.manifest["tasks"])
    api, branch, proposed = repository.api, repository.branch, repository.create_pr
    earlier = [(head.read(CARD) or b"").decode(), local_card(upload.folder)]
    card = model_card(upload, repository.id, earlier, metadata, None if proposed else repository.tag_name(tasks))
    additions = [CommitOperationAdd(name, file) for name, file in (upload.files | {CARD: card.encode()}).items()]
    # A .gitignore in the repository would otherwise drop files from the commit without a word.
    api.preupload_lfs_files(
        repository.id, additions, revision=branch, create_pr=proposed, gitignore_content="#", free_memory=False
    )
    # Large uploads take long, and nothing is visible before the commit.
    upload.check_unchanged()
    repository.check_visibility()
    if upload.has_ledger and upload.hub_rows == "private" and not repository.is_private():
        raise CheckpointError(f"{repository.id} became public during the push, so nothing was committed. Push again.")
    if not (proposed or head.is_fork) and head.sha and head.manifest and len(head.manifest["tasks"]) < tasks:
        # In case the push before this one failed between its commit and its tag, or was a pull request.
        repository.tag(len(head.manifest["tasks"]), head.sha, move=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "It seems that you are about to commit a data file")
        return api.create_commit(
            repository.id,
            [*additions, *map(CommitOperationDelete, _stale(head, upload))],
            commit_message=message or f"Task {tasks}",
            commit_description=description,
            revision=branch,
            create_pr=proposed,
            parent_commit=head.sha,
        )


def _stale(head: Commit, upload: Upload) -> list[str]:
    """What belongs to the previous checkpoint and not to this one. Other files are their owner's."""
    previous = {CONFIG, ADAPTER_CONFIG, *(f"{FOLDER}/{name}" for name in STATE_FILES)}
    # A trainer that was given no tokenizer should not take away the repository's.
    if head.manifest and any(
        name.endswith(("tokenizer_config.json", "processor_config.json")) for name in upload.files
    ):
        previous.update(head.manifest["files"])
    owned = (name for name in head.files if name in previous or is_weights(name))
    return sorted(set(owned) - upload.files.keys() - {CARD})


def _warn_of_earlier_rows(repository: Repository, head: Commit) -> None:
    try:
        with explained(f"The history of {repository.id} could not be searched for replay rows"):
            ref = repository.branch if ROWS in head.files else repository.ref_with(ROWS)
    except CheckpointError as error:
        # The push has succeeded all the same.
        logger.warning(error)
        return
    if ref:
        logger.warning(
            f"This commit holds no replay rows, but earlier commits of {repository.id} still do, under {ref}, and "
            "whoever can read the repository can read them. To publish without rows, push to a new repository."
        )
