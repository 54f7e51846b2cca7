"""Push a checkpoint's weights, state and card in one commit, and tag it or open a pull request for it."""

import logging
import warnings
from contextlib import suppress
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete

from hf_incremental.checkpoint.layout import ADAPTER_CONFIG, CONFIG, FOLDER
from hf_incremental.errors import CheckpointError
from hf_incremental.hub.card import model_card
from hf_incremental.hub.edits import CARD, local_card
from hf_incremental.hub.repository import Commit, Repository, explained, is_weights
from hf_incremental.hub.upload import ROWS, Upload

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
    tasks, safe = len(upload.manifest["tasks"]), f"The checkpoint is safe in {upload.folder}."
    with explained(f"The push to {repository.id} failed", f"{safe} The push can be repeated."):
        head = repository.head()
        if upload.is_adapter and upload.base_model == repository.id:
            raise CheckpointError(f"The adapter would replace its own base model, {repository.id}. Name another.")
        origin, proposed = (upload.manifest["id"], upload.manifest["lineage"]), repository.create_pr
        if not overwrite:
            repository.check_parent(head, *origin)
        if conflict := proposed and not repository.is_parent(head, *origin):
            logger.warning(f"{_CONFLICT} The pull request says so.")
        earlier = [(head.read(CARD) or b"").decode(), local_card(upload.folder)]
        tag = None if proposed else repository.tag_name(tasks)
        card = model_card(upload, repository.id, earlier, metadata or {}, tag)
        additions = [CommitOperationAdd(name, file) for name, file in (upload.files | {CARD: card.encode()}).items()]
        # A .gitignore in the repository would otherwise drop files from the commit without a word.
        repository.api.preupload_lfs_files(
            repository.id,
            additions,
            revision=repository.branch,
            create_pr=proposed,
            gitignore_content="#",
            free_memory=False,
        )
        # Large uploads take long, and nothing is visible before the commit.
        upload.check_unchanged()
        repository.check_visibility()
        if tag and head.sha and head.manifest and len(head.manifest["tasks"]) < tasks:
            # In case the push before this one failed between its commit and its tag, or was a pull request.
            repository.tag(len(head.manifest["tasks"]), head.sha, move=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "It seems that you are about to commit a data file")
            commit = repository.api.create_commit(
                repository.id,
                [*additions, *map(CommitOperationDelete, _stale(head, upload))],
                commit_message=message or f"Task {tasks}",
                commit_description=_CONFLICT if conflict else None,
                revision=repository.branch,
                create_pr=proposed,
                parent_commit=head.sha,
            )
    if tag:
        with explained(f"The checkpoint is in {repository.id}, but its tag is not", "Push again to add the tag."):
            repository.tag(tasks, commit.oid)
    if head.manifest and not upload.has_rows and upload.manifest["method"] == "finetune":
        _warn_of_earlier_rows(repository, head)
    return commit


def _stale(head: Commit, upload: Upload) -> list[str]:
    """What belongs to the previous checkpoint and not to this one. Other files are their owner's."""
    previous = {CONFIG, ADAPTER_CONFIG}
    # A trainer that was given no tokenizer should not take away the repository's.
    if head.manifest and any(
        name.endswith(("tokenizer_config.json", "processor_config.json")) for name in upload.files
    ):
        previous.update(head.manifest["files"])
    owned = (name for name in head.files if name in previous or is_weights(name) or name.startswith(f"{FOLDER}/"))
    return sorted(set(owned) - upload.files.keys() - {CARD})


def _warn_of_earlier_rows(repository: Repository, head: Commit) -> None:
    # The push has succeeded, whatever becomes of these requests.
    with suppress(CheckpointError), explained(repository.id):
        if ROWS in head.files or any(
            ROWS in Commit(repository, commit.commit_id).files
            for commit in repository.api.list_repo_commits(repository.id, revision=head.sha)
        ):
            logger.warning(
                f"This commit holds no replay rows, but earlier commits of {repository.id} still do, and whoever can "
                "read the repository can read them. To publish without rows, push to a new repository."
            )
