"""Import a subcommand, and tune a process that is the command's own. A library could not do that to its user's."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import NoReturn

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def imported(command: str) -> ModuleType:
    return import_tuned(f"{__package__}.{command}")


def import_tuned(name: str) -> ModuleType:
    """For any module that may be the first to import torch."""
    if "torch" in sys.modules:
        return import_module(name)
    # torch then asks for huge pages, and a large tensor takes far fewer page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The libraries make a million objects that all last. Searching them for garbage would take a quarter of the time.
    gc.disable()
    try:
        module = import_module(name)
    finally:
        gc.freeze()
        gc.enable()
    if "torch" in sys.modules and not sys.modules["torch"].accelerator.is_available():
        _keep_freed_memory()
    return module


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Their default ends the process at once, and would leave copies of users' rows in temporary folders."""
    with ExitStack() as undo:
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        yield


def exit_after(main: Callable[[], int]) -> NoReturn:
    """Exit with its status, without the fifth of a second in which Python and torch take their objects apart."""
    status: int | None = None

    # It runs once threads have been joined and all that `main` registers has run. Only `logging` registers earlier.
    @atexit.register
    def leave() -> None:
        with suppress(OSError):
            if status is not None:
                logging.shutdown()
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(status)

    sys.exit(status := main())


def _keep_freed_memory() -> None:
    """Each step on a CPU frees its large tensors, and would get their memory from the system again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
