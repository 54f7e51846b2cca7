"""`hf-incremental push`."""

import argparse
from pathlib import Path
from typing import TextIO

from hf_incremental.checkpoint.locate import read_manifest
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
    upload = Upload(folder, rows != "none", arguments.base_model)
    repository = Repository(
        arguments.repo, arguments.branch, private=arguments.private, private_rows=upload.has_rows and rows == "private"
    )
    commit = push(upload, repository, overwrite=arguments.overwrite, message=arguments.message)
    tag = repository.tag_name(len(upload.manifest["tasks"]))
    holds = "with its replay rows, which are raw data" if upload.has_rows else "without replay rows"
    print(f"Pushed {folder} to {repository.id} as {tag}, {holds}.\n{commit.commit_url}", file=results)
