"""Temporary folders for copies of users' rows."""

import atexit
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from types import FrameType

_FOLDERS: list[tuple[int, Path]] = []


def scratch_folder() -> Path:
    """A private folder that lasts until the process ends: data sets derived from a mapped file reopen it by path."""
    _FOLDERS.append((os.getpid(), Path(tempfile.mkdtemp(prefix="hf-incremental-"))))
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    return _FOLDERS[-1][1]


@atexit.register
def _remove() -> None:
    # A forked worker inherits the list.
    for folder in (folder for owner, folder in _FOLDERS if owner == os.getpid()):
        shutil.rmtree(folder, ignore_errors=True)


def _terminate(number: int, frame: FrameType | None) -> None:
    """What the signal does by default, but only once the folders are gone."""
    _remove()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
