"""Temporary folders for copies of users' rows."""

import atexit
import shutil
import tempfile
from pathlib import Path


def scratch_folder() -> Path:
    """A private folder that lasts until the process exits: data sets derived from a mapped file reopen it by path."""
    folder = Path(tempfile.mkdtemp(prefix="hf-incremental-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
