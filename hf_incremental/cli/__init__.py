"""The `hf-incremental` command. Heavy libraries are imported only once the arguments are known to be sound."""

import errno
import io
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import NoReturn, TextIO

from hf_incremental.cli.arguments import parse, with_flags
from hf_incremental.cli.start import exit_after, exiting_on_signals, imported
from hf_incremental.errors import IncrementalError

MISTAKE = 2
INTERRUPTED = 130
_SHARED = ("learn", "prepare")


def script() -> NoReturn:
    """The command, as a process of its own."""
    exit_after(main)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    arguments = parse(argv)
    results, is_main = sys.stdout, os.environ.get("RANK", "0") == "0"
    if not is_main and arguments.command not in _SHARED:
        return 0
    # Of the processes that a launcher starts, the others show only their errors.
    progress = sys.stderr if is_main else io.StringIO()
    # A gate whose verdict is cut off has not passed.
    status = int(any(getattr(arguments, name, None) is not None for name in ("max_drop", "max_label_drop")))
    try:
        # Libraries print their progress to stdout, which is for results alone.
        with redirect_stdout(progress), redirect_stderr(progress), exiting_on_signals():
            status = imported(arguments.command).run(arguments, results)
        results.flush()
    except IncrementalError as error:
        print(f"hf-incremental: error: {with_flags(str(error))}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # As with `| head`.
        _discard(results)
    except Exception as error:
        if not _is_out_of_space(error):
            raise
        advice = f"Free some space where the output goes, and in {tempfile.gettempdir()}."
        print(f"hf-incremental: error: a disk is full ({error}). {advice}", file=sys.stderr)
        with suppress(OSError):
            results.flush()
            return MISTAKE
        _discard(results)
        return MISTAKE
    return status or 0


def _discard(results: TextIO) -> None:
    """Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())


def _is_out_of_space(error: BaseException | None) -> bool:
    """Libraries that write from C++ or Rust keep only the system's words, or say that a write failed."""
    signs = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "PytorchStreamWriter failed writing"]
    return error is not None and (any(sign in str(error) for sign in signs) or _is_out_of_space(error.__context__))
