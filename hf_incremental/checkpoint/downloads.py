"""Download from the revision of a Hub repository that holds a state."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants
from transformers.utils.hub import cached_file, resolve_revision

from hf_incremental.checkpoint.layout import ADAPTER_CONFIG, CONFIG, FOLDER, MANIFEST, STATE_ID, read_config
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.checkpoint.revisions import all_commits


def downloader(name: str, state_id: str | None, token: str | None, advice: str) -> Callable[[str], Path]:
    """From a file's name to its place in the cache. All files come from one commit."""
    repository, _, revision = name.partition("@")
    if state_id and not revision:
        with reported(f"The state of {name} cannot be found", advice):
            revision = _revision_with(repository, state_id, token)
    commit = resolve_revision(repository, revision or None, token=token)
    return lambda file: Path(cached_file(repository, file, revision=commit, token=token))


def _revision_with(repository: str, state_id: str, token: str | None) -> str:
    """The revision that holds this state, which may have been loaded into a `cache_dir` that is not known here."""
    if snapshot := cached_snapshot(repository, CONFIG, state_id):
        return snapshot.name

    def holds(revision: str) -> bool:
        with suppress(OSError):
            for config in (ADAPTER_CONFIG, CONFIG):
                options = {"revision": revision, "token": token, "_raise_exceptions_for_missing_entries": False}
                if path := cached_file(repository, config, **options):
                    return read_config(Path(path).parent).get(STATE_ID) == state_id
        return False

    if holds("main"):
        return "main"
    return next((sha for sha, _ in all_commits(HfApi(token=token), repository) if holds(sha)), "main")


def cached_snapshot(repository: str, config: str, state_id: str | None) -> Path | None:
    """A model does not remember its revision, but loading it left that revision's configuration in the cache."""
    configs = Path(constants.HF_HUB_CACHE).glob(f"models--{repository.replace('/', '--')}/snapshots/*/{config}")
    found = [path for path in configs if state_id and read_config(path.parent).get(STATE_ID) == state_id]
    # Commits that only edit the card share a state. One whose state is cached also serves offline.
    found.sort(key=lambda path: ((path.parent / FOLDER / MANIFEST).exists(), path.lstat().st_mtime))
    return found[-1].parent if found else None
