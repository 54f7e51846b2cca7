"""Search all of a Hub repository's history."""

from collections.abc import Iterator

from huggingface_hub import HfApi


def all_commits(api: HfApi, repository: str) -> Iterator[tuple[str, str]]:
    """Each commit once, with a branch, tag or pull request that leads to it. Their tips come first."""
    found = api.list_repo_refs(repository, include_pull_requests=True)
    tips: dict[str, str] = {}
    for ref in [*found.branches, *found.tags, *(found.pull_requests or [])]:
        tips.setdefault(ref.target_commit, ref.ref)
    yield from tips.items()
    seen, walked = set(tips), set()
    for tip, name in tips.items():
        if tip not in walked:
            history = [commit.commit_id for commit in api.list_repo_commits(repository, revision=tip)]
            yield from ((sha, name) for sha in history if sha not in seen)
            seen.update(history)
            walked.update(history)
