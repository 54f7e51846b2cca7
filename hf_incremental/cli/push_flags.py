"""The flags of `hf-incremental push`."""

import argparse
from dataclasses import fields

from hf_incremental.config import IncrementalConfig


def add_push_flags(parser: argparse.ArgumentParser) -> None:
    rows = next(field.metadata for field in fields(IncrementalConfig) if field.name == "hub_rows")
    parser.add_argument("--repo", "--hub-model-id", required=True, metavar="ID", help="The Hub repository.")
    parser.add_argument(
        "--hub-rows",
        "--hub_rows",
        choices=rows["choices"],
        help=f"{rows['help']} Default: private, or none if the checkpoint was learned with that.",
    )
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument(
        "--public", dest="private", action="store_false", default=None, help="Make a new repository public."
    )
    visibility.add_argument("--private", action="store_true", default=None, help="Refuse a public repository.")
    parser.add_argument("--branch", help="The branch to push to. Default: main.")
    parser.add_argument(
        "--create-pr", "--create_pr", action="store_true", help="Open a pull request, and leave the branch as it is."
    )
    parser.add_argument("--message", help="The commit message.")
    parser.add_argument("--base-model", metavar="ID", help="The Hub id of a base model that was loaded from a folder.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Push even if the repository holds a model that M does not continue."
    )
