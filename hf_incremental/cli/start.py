"""Import a subcommand, and tune a process that is the command's own. A library could not do that to its user's."""

import ctypes
import gc
import os
import platform
import sys
from importlib import import_module
from types import ModuleType

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def imported(command: str) -> ModuleType:
    name = f"{__package__}.{command}"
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


def _keep_freed_memory() -> None:
    """Each step on a CPU frees its large tensors, and would get their memory from the system again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
