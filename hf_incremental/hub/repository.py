"""One branch of a model repository, and what may be committed to it."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError

from hf_incremental import __version__
from hf_incremental.checkpoint.layout import ADAPTER_WEIGHTS, FOLDER, MANIFEST, WEIGHTS
from hf_incremental.checkpoint.manifest import parse_manifest
from hf_incremental.errors import CheckpointError, IncrementalError

logger = logging.getLogger(__name__)

MAIN = "main"
_ROWS_ADVICE = (
    "the checkpoint's replay rows are your raw data. Use a private repository, set `hub_rows` to 'none' to publish "
    "without the rows, or set it to 'public' to publish them."
)
_CAUSES = {
    401: "the Hub did not accept the token. Run `hf auth login`, or set HF_TOKEN",
    403: "the token may not write there. Use one with write access, or name a repository of your own",
    412: "someone else pushed to it meanwhile, and nothing was replaced. Push again to see whether the two conflict",
    429: "the Hub is limiting requests. Try again later",
}


@contextmanager
def explained(failure: str, outcome: str = "") -> Iterator[None]:
    """The client raises many kinds of exception, and wraps some in others."""
    try:
        yield
    except IncrementalError:
        raise
    except Exception as error:
        reply = next((one for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError)), None)
        status = reply.response.status_code if reply else 0
        cause = f"{_CAUSES[status]} ({status})" if status in _CAUSES else str(reply or error) or repr(error)
        raise CheckpointError(f"{failure}: {cause.rstrip('.')}. {outcome}".rstrip()) from None


@dataclass
class Commit:
    repository: "Repository"
    sha: str | None

    @cached_property
    def files(self) -> dict[str, RepoFile]:
        api, name = self.repository.api, self.repository.id
        found = api.list_repo_tree(name, revision=self.sha, recursive=True) if self.sha else []
        return {entry.path: entry for entry in found if isinstance(entry, RepoFile)}

    @property
    def weights(self) -> dict[str, str]:
        """The id of each weight file's content."""
        return {name: file.blob_id for name, file in self.files.items() if is_weights(name)}

    @cached_property
    def manifest(self) -> dict[str, Any] | None:
        """None unless the commit holds a state that this release can read, with the weights that it was saved with."""
        content = self.read(f"{FOLDER}/{MANIFEST}")
        try:
            manifest = parse_manifest(content or b"", MANIFEST)
        except CheckpointError:
            return None
        stored = [file.lfs for name, file in self.files.items() if name in (WEIGHTS, ADAPTER_WEIGHTS) and file.lfs]
        return manifest if all(lfs.sha256 == manifest["weights_checksum"] for lfs in stored) else None

    def read(self, name: str) -> bytes | None:
        if name not in self.files:
            return None
        with tempfile.TemporaryDirectory() as cache:
            api = self.repository.api
            return Path(api.hf_hub_download(self.repository.id, name, revision=self.sha, cache_dir=cache)).read_bytes()


def is_weights(name: str) -> bool:
    """Of the repository's own model, in any of the forms that Transformers or PEFT would load."""
    stems, endings = ("model", "pytorch_model", "adapter_model"), (".safetensors", ".bin", ".index.json")
    return "/" not in name and name.startswith(stems) and name.endswith(endings)


class Repository:
    """Opening one creates it if need be, private unless `private` is False, and proves the right to write to it.

    `private_rows` says that it is to hold replay rows which the user has not agreed to publish. With `create_pr`,
    a push is proposed to the branch in a pull request, which whoever can read the repository may open.
    """

    def __init__(
        self,
        name: str,
        branch: str | None = None,
        token: str | None = None,
        private: bool | None = None,
        private_rows: bool = False,
        create_pr: bool = False,
    ) -> None:
        self.api = HfApi(token=token, library_name="hf_incremental", library_version=__version__)
        self.branch, self._wants_private, self._private_rows = branch or MAIN, private, private_rows
        self.create_pr = create_pr
        if private_rows and private is False:
            raise CheckpointError(f"{name} is to be public, and {_ROWS_ADVICE}")
        with explained(f"Cannot push to {name}"):
            self.id = self.api.create_repo(name, private=private is not False, exist_ok=True).repo_id
            # `create_repo` passes anyone who can read. Announcing a file takes the right to write, and sends nothing.
            self.api.preupload_lfs_files(self.id, [CommitOperationAdd("README.md", b"")], create_pr=create_pr)
            self.check_visibility()
            if self.branch != MAIN and not create_pr:
                self.api.create_branch(self.id, branch=self.branch, exist_ok=True)

    def head(self) -> Commit:
        return Commit(self, self.api.model_info(self.id, revision=self.branch).sha)

    def check_visibility(self) -> None:
        """Asked anew each time, since it can be changed on the Hub at any moment."""
        if not (self._private_rows or self._wants_private) or (private := self.api.model_info(self.id).private):
            return
        # The Hub always says. A server of one's own, behind `HF_ENDPOINT`, may have no such notion.
        if private is None and not self._private_rows:
            logger.warning(f"{self.api.endpoint} does not say whether {self.id} is private. Check who can read it.")
            return
        if private is None:
            raise CheckpointError(f"{self.api.endpoint} does not say whether {self.id} is private, and {_ROWS_ADVICE}")
        if self._private_rows:
            raise CheckpointError(f"{self.id} is public, and {_ROWS_ADVICE}")
        raise CheckpointError(f"{self.id} already exists and is public. Make it private on the Hub, or name another.")

    def is_parent(self, commit: Commit, state_id: str | None, lineage: dict[str, Any]) -> bool:
        """Whether the commit holds no model, this state, or what this state was continued from."""
        if not commit.weights:
            return True
        if commit.manifest:
            return commit.manifest["id"] in (state_id, *lineage["ancestors"])
        base = lineage.get("base_commit") if lineage.get("base_model") == self.id else None
        return Commit(self, base).weights == commit.weights

    def check_parent(self, head: Commit, state_id: str | None, lineage: dict[str, Any]) -> None:
        """Refuse to replace a model that this state was not continued from. A pull request replaces nothing."""
        if self.create_pr or self.is_parent(head, state_id, lineage):
            return
        raise CheckpointError(
            f"{self.id} holds a model that this one was not continued from: someone else has pushed to it, or it is "
            "another model's repository. Nothing was replaced. Learn the task again from the repository's model, or "
            "push to another repository or branch. To replace it all the same, push with `overwrite`."
        )

    def tag_name(self, tasks: int) -> str:
        return f"task-{tasks}" if self.branch == MAIN else f"{self.branch}-task-{tasks}"

    def tag(self, tasks: int, sha: str, move: bool = True) -> None:
        """A task's tag follows its latest commit, so that it never leads to a label or rows that were taken back."""
        name = self.tag_name(tasks)
        self.api.create_tag(self.id, tag=name, revision=sha, exist_ok=True)
        if not move or (tagged := self.api.model_info(self.id, revision=name).sha) == sha:
            return
        try:
            self.api.delete_tag(self.id, tag=name)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            logger.warning(f"This server cannot move tags, so {name} still leads to the earlier commit {tagged}.")
        self.api.create_tag(self.id, tag=name, revision=sha, exist_ok=True)
