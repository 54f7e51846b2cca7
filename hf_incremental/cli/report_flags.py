"""The flags of `hf-incremental report`."""

import argparse
from pathlib import Path


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Write the report as JSON.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Also write it as one self-contained page.")
