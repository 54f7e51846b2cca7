"""Errors that a user can act on. The command prints them without a traceback and exits with status 2."""


class IncrementalError(ValueError):
    """A mistake in the request, or a task that cannot be finished."""


class DataError(IncrementalError):
    """Rows or files that cannot be used as they are."""


class CheckpointError(IncrementalError):
    """A checkpoint that is damaged, belongs to other weights, or cannot be written."""
