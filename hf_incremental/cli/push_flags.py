"""The flags of `hf-incremental push`."""

import argparse


def add_push_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repo", required=True, help="The Hub repository.")
