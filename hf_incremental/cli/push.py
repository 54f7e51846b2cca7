"""`hf-incremental push`."""

import argparse
from pathlib import Path
from typing import TextIO

from hf_incremental.checkpoint.locate import read_manifest
from hf_incremental.errors import CheckpointError
from hf_incremental.hub.parcel import Parcel
from hf_incremental.hub.repository import Repository
from hf_incremental.hub.upload import push


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    folder = Path(arguments.model)
    if not folder.is_dir():
        raise CheckpointError(f"No folder {folder} exists. Name the folder that `hf-incremental learn` saved to.")
    # Only the stricter setting is inherited: whoever made the checkpoint cannot consent for whoever pushes it.
    withheld = read_manifest(str(folder))["settings"].get("hub_rows") == "none"
    rows = arguments.hub_rows or ("none" if withheld else "private")
    parcel = Parcel(folder, rows != "none", arguments.base_model)
    repository = Repository(
        arguments.repo, arguments.branch, private=arguments.private, private_rows=parcel.has_rows and rows == "private"
    )
    commit = push(parcel, repository, overwrite=arguments.overwrite, message=arguments.message)
    tag = repository.tag_name(len(parcel.manifest["tasks"]))
    holds = "with its replay rows, which are raw data" if parcel.has_rows else "without replay rows"
    print(f"Pushed {folder} to {repository.id} as {tag}, {holds}.\n{commit.commit_url}", file=results)
