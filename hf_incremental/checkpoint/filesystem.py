"""What saving needs of a file system, also of one that lacks some of it, such as a network share."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock

from hf_incremental.checkpoint.layout import HIDDEN

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EBADF)
# A lock that is only a file outlives a writer that was killed.
_SOFT_LOCK_SECONDS = 600


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / f"{HIDDEN}.lock"))
        except (OSError, NotImplementedError) as error:
            if getattr(error, "errno", errno.ENOSYS) not in _UNSUPPORTED:
                raise
            stack.enter_context(SoftFileLock(folder / f"{HIDDEN}.held", timeout=_SOFT_LOCK_SECONDS))
        yield


def flush(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES, errno.EPERM):
            raise
    finally:
        os.close(descriptor)


def copy_access(source: Path, target: Path) -> None:
    """The mode and the group, as far as the file system has them and the user may set them."""
    with suppress(OSError):
        shutil.copymode(source, target)
        if hasattr(os, "chown"):
            os.chown(target, -1, source.stat().st_gid)
