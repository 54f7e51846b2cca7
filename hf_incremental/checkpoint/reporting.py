"""Turn a library's failure over a file into an error that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from hf_incremental.errors import CheckpointError, IncrementalError


@contextmanager
def reported(what: str, advice: str = "") -> Iterator[None]:
    """A damaged file, a full disk or a broken connection surfaces as whatever its library happens to raise."""
    try:
        yield
    except IncrementalError:
        raise
    except Exception as error:
        raise CheckpointError(f"{what}: {error}\n{advice}".rstrip()) from None
