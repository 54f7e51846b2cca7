import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.examples.conftest import ROOT, _checkout, command, command_lines, hub, stand_ins  # noqa: F401

BLOCK = re.compile(r"^(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SET_UP = (["pip", "install"], ["make", "test"])


def _arguments(words):
    """Those of the command. A launcher's processes cost too much here, and tests/distributed starts them."""
    match words:
        case ["hf-incremental", *arguments]:
            return arguments
        case ["accelerate", "launch", "--config_file", file, "-m", "hf_incremental", *arguments] if Path(file).exists():
            return arguments
    pytest.fail(f"No test can run {words}.")


@pytest.fixture
def follow(command):  # noqa: F811
    """Runs a page's shell and Python blocks in their order. Returns what the commands printed, and Python's names."""

    def run(page):
        printed, names = "", {"__name__": "__main__"}
        for not_run, language, code in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")):
            assert language in ("sh", "python", "text") and code
            if language == "python" and not not_run:
                exec(compile(code, page, "exec"), names)
            for words in command_lines(code) if language == "sh" and not not_run else ():
                if words[:2] not in SET_UP:
                    result = command(*_arguments(words))
                    # A gate may fail these models, whose weights are random, but must then say so.
                    assert result.status == int("\nFailed: --max-" in result.out), (
                        f"{words}\n{result.out}\n{result.err}"
                    )
                    printed += result.out
        return SimpleNamespace(printed=printed, names=names)

    return run
