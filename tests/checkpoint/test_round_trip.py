"""What a task leaves in memory is what a new process loads, and goes on from."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from hf_incremental.checkpoint.sources import read_manifest
from tests.checkpoint import round_trip
from tests.checkpoint.round_trip import LANGUAGE_TASK, TASKS, Case

ASSETS = constants.HF_ASSETS_CACHE
EVERY = map(Case._make, product(LANGUAGE_TASK, ("bare", "language", "classifier"), TASKS, ("full", "lora", "peft")))
# Each architecture, start, task type and route at least once, where fresh weights are most easily lost.
QUICK = [
    Case("bert", "language", "regression", "lora"),
    Case("bert", "language", "classification", "peft"),
    Case("roberta", "bare", "masked-lm", "lora"),
    Case("xlm-roberta", "classifier", "classification", "full"),
    Case("distilbert", "bare", "multi-label", "lora"),
    Case("deberta-v2", "bare", "classification", "peft"),
    Case("modernbert", "bare", "token-classification", "lora"),
    Case("electra", "classifier", "regression", "lora"),
    Case("albert", "language", "classification", "peft"),
    Case("mpnet", "language", "token-classification", "full"),
    Case("gpt2", "language", "classification", "lora"),
    Case("llama", "bare", "causal-lm", "lora"),
    Case("qwen3", "bare", "causal-lm", "peft"),
    Case("mistral", "language", "regression", "full"),
    Case("gemma3_text", "bare", "multi-label", "full"),
    Case("t5", "language", "classification", "lora"),
    Case("bart", "bare", "seq2seq", "lora"),
    Case("bart", "language", "classification", "peft"),
]
REST = [pytest.param(case, marks=pytest.mark.matrix) for case in EVERY if case.exists and case not in QUICK]


@pytest.fixture(autouse=True)
def _own_notes(monkeypatch):
    """The two processes are one user's."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", ASSETS)


@pytest.fixture(scope="module")
def continued(request, tmp_path_factory):
    """The folder in which the selected cases have learned two tasks, and what went wrong. Starting a process costs
    more than a task, so they share one."""
    root = tmp_path_factory.mktemp("round_trip")
    cases = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    failures = round_trip.failures(round_trip.first_task, cases, root)
    (root / "cases.json").write_text(json.dumps([case for case in cases if str(case) not in failures]))
    subprocess.run(
        [sys.executable, "-m", round_trip.__name__, root],
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_ASSETS_CACHE": ASSETS},
    )
    return root, failures | json.loads((root / "failures.json").read_text())


@pytest.mark.xdist_group("round_trip")
@pytest.mark.parametrize("case", QUICK + REST, ids=str)
def test_a_new_process_loads_what_was_learned_and_continues(continued, case):
    root, failures = continued
    if str(case) in failures:
        pytest.fail(failures[str(case)], pytrace=False)
    round_trip.loaded(case, root / f"{case}-2")
    assert len(read_manifest(str(root / f"{case}-2"))["tasks"]) == 2
    first, second = (torch.load(root / f"{case}-{number}.pt")["logits"] for number in (1, 2))
    assert not torch.allclose(first, second[..., : first.shape[-1]], atol=10 * round_trip.TOLERANCE)
