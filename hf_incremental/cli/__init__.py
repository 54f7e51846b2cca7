"""The `hf-incremental` command. Heavy libraries are imported only once the arguments are known to be sound."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from hf_incremental.cli.arguments import parse, with_flags
from hf_incremental.cli.start import imported
from hf_incremental.errors import IncrementalError

MISTAKE = 2
INTERRUPTED = 130
_SHARED = ("learn", "prepare")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    arguments = parse(argv)
    results, is_main = sys.stdout, os.environ.get("RANK", "0") == "0"
    if not is_main and arguments.command not in _SHARED:
        return 0
    # Of the processes that a launcher starts, the others show only their errors.
    progress = sys.stderr if is_main else io.StringIO()
    # A gate whose verdict is cut off has not passed.
    status = int(getattr(arguments, "max_drop", None) is not None)
    try:
        # Libraries print their progress to stdout, which is for results alone.
        with redirect_stdout(progress), redirect_stderr(progress):
            status = imported(arguments.command).run(arguments, results)
        results.flush()
    except IncrementalError as error:
        print(f"hf-incremental: error: {with_flags(str(error))}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
    return status or 0
