"""A command imports only the libraries that it uses, and exits at once: those are most of a short call's time."""

import json
import runpy
import subprocess
import sys

import pytest
from transformers.generation import candidate_generator

from hf_incremental.tasks import task_types, traits
from tests import tiny

LIBRARIES = {"torch", "transformers", "datasets", "pandas", "pyarrow", "scipy", "sklearn", "peft", "evaluate"}
FOR_TRAINING = {"peft", "sklearn", "evaluate"}
if hasattr(candidate_generator, "roc_curve"):
    # In these releases of Transformers, every model imports it.
    FOR_TRAINING.remove("sklearn")


def libraries_after(code, *arguments):
    script = f"import gc, json, sys; from hf_incremental import cli; {code}; print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return LIBRARIES.intersection(json.loads(done.stdout.splitlines()[-1]))


def test_report_imports_none(first_task, tmp_path):
    flags = ("report", "--model", first_task, "--html", tmp_path / "report.html")
    assert not libraries_after("assert cli.main(sys.argv[1:]) == 0", *flags)


def test_push_imports_none_for_its_upload_and_card(first_task):
    upload = "cli.imported('push').Upload(__import__('pathlib').Path(sys.argv[1]))"
    card = "assert 'boat' in sys.modules['hf_incremental.hub.card'].model_card(upload, 'a/b', [], {}, None)"
    assert not libraries_after(f"upload = {upload}; {card}", first_task)


def test_predict_imports_nothing_that_only_training_needs(first_task, write):
    flags = ("predict", "--model", first_task, "--data", write("rows.csv", tiny.rows(tiny.FIRST)))
    # The garbage collector must pass over torch's objects, although `predict` imports it only for a checkpoint.
    code = "assert cli.main(sys.argv[1:]) == 0 and id(sys.modules['torch']) not in map(id, gc.get_objects())"
    assert libraries_after(code, *flags).isdisjoint(FOR_TRAINING)


@pytest.mark.parametrize("name", ["evaluate", "merge", "forget", "rename", "calibrate"])
def test_a_command_that_does_not_train_leaves_out_peft(name):
    assert libraries_after("cli.imported(sys.argv[1])", name).isdisjoint(FOR_TRAINING)


def test_the_traits_of_a_task_type_are_those_of_its_class():
    unregistered = runpy.run_path(traits.__file__)["traits_named"]
    for one in task_types():
        assert unregistered(one.name) == (one.has_labels, one.pipeline, one.pipeline_options)


def test_a_quick_exit_keeps_the_status_the_output_and_the_clean_up():
    script = """
import atexit, threading
from hf_incremental.cli.start import exit_after

class Teardown:
    def __del__(self, write=__import__("os").write):
        write(1, b"teardown")

def main():
    atexit.register(print, "cleaned", end="")
    threading.Timer(0.1, print, ["joined"]).start()
    return 3

left = Teardown()
exit_after(main)
"""
    done = subprocess.run([sys.executable, "-E", "-B", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "joined\ncleaned", "")
