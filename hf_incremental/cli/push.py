"""`hf-incremental push`."""

import argparse
from pathlib import Path
from typing import TextIO

from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.errors import CheckpointError
from hf_incremental.hub.push import push
from hf_incremental.hub.repository import Repository
from hf_incremental.hub.upload import Upload


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    folder = Path(arguments.model)
    if not folder.is_dir():
        raise CheckpointError(f"No folder {folder} exists. Name the folder that `hf-incremental learn` saved to.")
    # Only the stricter setting is inherited: whoever made the checkpoint cannot consent for whoever pushes it.
    withheld = read_manifest(str(folder))["settings"].get("hub_rows") == "none"
    rows = arguments.hub_rows or ("none" if withheld else "private")
    upload = Upload(folder, rows, arguments.base_model)
    private_rows = upload.has_rows and rows == "private"
    repository = Repository(
        arguments.repo, arguments.branch, None, arguments.private, private_rows, arguments.create_pr
    )
    commit = push(upload, repository, overwrite=arguments.overwrite, message=arguments.message)
    name = commit.pr_revision or repository.tag_name(len(upload.manifest["tasks"]))
    holds = "with its replay rows, which are raw data" if upload.has_rows else "without replay rows"
    if arguments.create_pr and not commit.pr_url:
        print(f"{repository.id} already holds {folder}, so no pull request was opened.", file=results)
    else:
        print(
            f"Pushed {folder} to {repository.id} as {name}, {holds}.\n{commit.pr_url or commit.commit_url}",
            file=results,
        )
        if upload.has_ledger:
            print("It holds the ledger, which confirms a guess at a learned row.", file=results)
