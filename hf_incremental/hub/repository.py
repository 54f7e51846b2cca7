"""One branch of a model repository, and what may be committed to it."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from hf_incremental import __version__
from hf_incremental.checkpoint.layout import ADAPTER_WEIGHTS, FOLDER, MANIFEST, WEIGHTS
from hf_incremental.checkpoint.manifest import parse_manifest
from hf_incremental.checkpoint.revisions import all_commits
from hf_incremental.errors import CheckpointError, IncrementalError

logger = logging.getLogger(__name__)

MAIN = "main"
_ROWS_ADVICE = (
    "the checkpoint's replay rows are your raw data. Use a private repository, set `hub_rows` to 'none' to publish "
    "without the rows, or set it to 'public' to publish them."
)
_ADVICE = {
    401: "Run `hf auth login`, or set HF_TOKEN",
    403: "If the token may not write there, use one that may, open a pull request with `create_pr`, or name another",
    412: "It seems that someone else pushed meanwhile. Nothing was replaced. Push again to see if the two conflict",
    429: "Try again later",
}
# A full account is refused with the same status as a token without rights.
_NO_ROOM = re.compile("storage|quota|limit", re.IGNORECASE)
_LOADED_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_WEIGHTS_ENDINGS = (".safetensors", ".bin", ".onnx", ".gguf", ".h5", ".msgpack")


@contextmanager
def explained(failure: str, outcome: str = "") -> Iterator[None]:
    """The client raises many kinds of exception, and wraps some in others."""
    try:
        yield
    except IncrementalError:
        raise
    except Exception as error:
        reply = next((one for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError)), None)
        cause = _refusal(reply) if reply else str(error) or repr(error)
        raise CheckpointError(f"{failure}: {cause.rstrip('.')}. {outcome}".rstrip()) from None


def _refusal(reply: HfHubHTTPError) -> str:
    """The server's own words. The client's message would add that the token is to blame."""
    status, words = reply.response.status_code, reply.server_message or reply.response.reason_phrase
    advice = "" if status == 403 and _NO_ROOM.search(words) else _ADVICE.get(status, "")
    return f'the Hub answered {status}, "{words}". {advice}'.rstrip()


@dataclass
class Commit:
    repository: Repository
    sha: str | None
    is_fork: bool = False
    """A new branch starts here, so a commit on top of it replaces nothing."""

    @cached_property
    def files(self) -> dict[str, RepoFile]:
        api, name = self.repository.api, self.repository.id
        found = api.list_repo_tree(name, revision=self.sha, recursive=True) if self.sha else []
        return {entry.path: entry for entry in found if isinstance(entry, RepoFile)}

    @property
    def weights(self) -> dict[str, str]:
        """The id of each weight file's content. Exports count only where they are all that there is of a model."""
        names = list(filter(is_weights, self.files)) or [name for name in self.exports if "/" not in name]
        return {name: self.files[name].blob_id for name in names}

    @property
    def exports(self) -> list[str]:
        """Weights that the owner keeps beside the model, such as a quantised copy."""
        found = (name for name in self.files if name.endswith(_WEIGHTS_ENDINGS) and not is_weights(name))
        return [name for name in found if not name.startswith((f"{FOLDER}/", "training_args"))]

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
    """Whether Transformers or PEFT would load this file unasked, as the repository's model."""
    return bool(_LOADED_WEIGHTS.fullmatch(name))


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

    def head(self) -> Commit:
        """A branch that does not exist yet holds nothing."""
        try:
            return Commit(self, self.api.model_info(self.id, revision=self.branch).sha)
        except RevisionNotFoundError:
            if self.create_pr:
                raise
            return Commit(self, None)

    @contextmanager
    def branch_for(self, state_id: str | None, lineage: dict[str, Any]) -> Iterator[Commit]:
        """The commit to build on. A new branch forks from `main` where this state did, and stays only if it is used."""
        if (head := self.head()).sha or self.branch == MAIN:
            yield head
            return
        history = [Commit(self, commit.commit_id, is_fork=True) for commit in self.api.list_repo_commits(self.id)]
        fork = next((commit for commit in history if self.is_parent(commit, state_id, lineage)), history[-1])
        self.api.create_branch(self.id, branch=self.branch, revision=fork.sha)
        try:
            yield fork
        except BaseException:
            with suppress(CheckpointError), explained(self.id):
                if self.head().sha == fork.sha:
                    self.api.delete_branch(self.id, branch=self.branch)
            raise

    def ref_with(self, name: str) -> str | None:
        """A branch, tag or pull request whose history holds this file. Whoever can read one can read them all."""
        commits = all_commits(self.api, self.id)
        return next((ref for sha, ref in commits if self.api.file_exists(self.id, name, revision=sha)), None)

    def is_private(self) -> bool:
        return self.api.model_info(self.id).private is True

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
            "another model's repository. Nothing was replaced. Learn the task again from the repository's model, "
            "push to a new branch, or open a pull request with `create_pr`. To replace it all the same, push "
            "with `overwrite`."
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
