"""The flags of `hf-incremental report`."""

import argparse


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Write the report as JSON.")
