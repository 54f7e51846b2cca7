"""The README's commands and Python, in the order in which a reader meets them."""

from pathlib import Path

from hf_incremental.checkpoint.locate import read_manifest
from tests.examples.conftest import ROOT, code_blocks, command_lines


def test_the_readme_runs(command, hub):
    hub.log_in("acme")
    names, ran = {"__name__": "__main__"}, set()
    for language, code in code_blocks(ROOT / "README.md"):
        if language == "python":
            exec(compile(code, "README.md", "exec"), names)
            ran.add("python")
        for program, *arguments in command_lines(code) if language in ("sh", "bash") else ():
            if program == "hf-incremental":
                result = command(*arguments)
                assert result.status == 0, f"{arguments}: {result.err}"
                ran.add(arguments[0])
    assert {"python", "learn"} <= ran
    checkpoints = [state.parent for state in Path("outputs").glob("*/incremental")]
    assert max(len(read_manifest(folder)["tasks"]) for folder in checkpoints) >= 2


def test_the_serving_guide_runs(command):
    names = {}
    for language, code in code_blocks(ROOT / "docs" / "serving.md"):
        if language == "python":
            exec(compile(code, "serving.md", "exec"), names)
        for program, *arguments in command_lines(code) if language == "sh" else ():
            assert program != "hf-incremental" or (result := command(*arguments)).status == 0, result.err
    assert names["label"] == names["predictor"]("I lost my card")[0]["label"]
